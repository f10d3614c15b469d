"""Starts the three servers of a local farm and waits until they answer."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from farm.cli.local import garage, postgres
from farm.cli.local.children import Children, Program
from farm.cli.local.folder import Folder
from farm.cli.local.identity import BUCKET, Identity, is_free

# It saves nothing, since Postgres holds the truth of every job.
VALKEY_CONFIG = """\
bind 127.0.0.1
port {port}
requirepass {password}
save ""
"""


def _valkey(programs: Path, folder: Folder, identity: Identity) -> Program:
    text = VALKEY_CONFIG.format(port=identity.ports["valkey"], password=identity.valkey_password)
    config = folder.write("valkey.conf", text)
    return Program("valkey", [str(programs / "valkey-server"), str(config)], options={"cwd": folder.path})


def start_servers(programs: Path, folder: Folder, identity: Identity, children: Children) -> None:
    def garage_is_provisioned() -> bool:
        return garage.provision(
            admin_url=identity.garage_admin_url,
            token=identity.garage_admin_token,
            bucket=BUCKET,
            access_key=identity.s3_access_key,
            secret_key=identity.s3_secret_key,
        )

    children.start(garage.program(programs, folder, identity))
    children.start(_valkey(programs, folder, identity))
    children.start(postgres.program(programs, folder, identity))
    children.wait_until(garage_is_provisioned, "Garage")
    children.wait_until(lambda: postgres.is_ready(identity), "PostgreSQL")
    children.wait_until(lambda: not is_free(identity.ports["valkey"]), "Valkey")


@contextmanager
def running_servers(programs: Path, folder: Folder, identity: Identity) -> Iterator[None]:
    """Run the servers alone, with no API, keeper or worker."""
    with closing(Children(folder)) as children:
        start_servers(programs, folder, identity, children)
        yield
