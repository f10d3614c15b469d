"""Starts the three servers of a local farm and waits until they answer."""

from pathlib import Path

from farm.cli.local import garage, postgres
from farm.cli.local.children import Children, Program
from farm.cli.local.folder import Folder
from farm.cli.local.identity import BUCKET, Identity, is_free


def _valkey(programs: Path, folder: Folder, identity: Identity) -> Program:
    """It saves nothing: all that it carries is prompts to look at Postgres."""
    lines = ["bind 127.0.0.1", f"port {identity.ports['valkey']}", f"requirepass {identity.valkey_password}", 'save ""']
    config = folder.write("valkey.conf", "\n".join(lines))
    return Program("valkey", [str(programs / "valkey-server"), str(config)], options={"cwd": folder.path})


def start_servers(programs: Path, folder: Folder, identity: Identity, children: Children) -> None:
    for describe in (garage.program, _valkey, postgres.program):
        children.start(describe(programs, folder, identity))
    admin = f"http://127.0.0.1:{identity.ports['garage_admin']}"
    key = (identity.s3_access_key, identity.s3_secret_key)
    children.wait_until(lambda: garage.provision(admin, identity.garage_admin_token, BUCKET, *key), "Garage")
    children.wait_until(lambda: postgres.is_ready(identity), "PostgreSQL")
    children.wait_until(lambda: not is_free(identity.ports["valkey"]), "Valkey")
