"""A private PostgreSQL: loopback only, behind a password."""

import os
import pwd
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

import psycopg

from farm.cli.local.children import Program
from farm.cli.local.folder import Folder
from farm.cli.local.identity import Identity
from farm.spec.errors import SetupError


def _access(data: Path) -> tuple[str, dict[str, Any]]:
    """The name by which PostgreSQL knows its data, and how to start it there.

    It refuses to run as root, and `nobody` may be unable to walk down to a folder of root's. So it is
    started inside the folder, and reaches it through the link that Linux keeps to a working directory.
    """
    options: dict[str, Any] = {"cwd": data, "env": {"PATH": os.defpath, "LC_ALL": "C"}}
    if os.geteuid() != 0:
        return str(data), options
    nobody = pwd.getpwnam("nobody")
    os.chown(data, nobody.pw_uid, nobody.pw_gid)
    return "/proc/self/cwd", options | {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _initialise(programs: Path, data: Path, password: str) -> None:
    """Beside its final place, so that an interrupted first start leaves nothing half made."""
    draft = data.with_suffix(".new")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(0o700)
    name, options = _access(draft)
    # With no terminal, initdb reads the password and its confirmation from standard input.
    flags = ["--username=farm", "--auth=scram-sha-256", "--pwprompt", "--encoding=UTF8", "--no-locale"]
    done = subprocess.run(
        [programs / "initdb", "-D", name, *flags],
        input=f"{password}\n" * 2,
        capture_output=True,
        text=True,
        start_new_session=True,
        **options,
    )
    if done.returncode:
        raise SetupError(f"PostgreSQL could not create {data}. Choose another folder with --dir.\n{done.stderr}")
    draft.rename(data)


def program(programs: Path, folder: Folder, identity: Identity) -> Program:
    data = folder.path / "postgres"
    if not data.exists():
        _initialise(programs, data, identity.postgres_password)
    # The folder's lock shows that no other server is on this data; a stale id here could pass for a live one.
    (data / "postmaster.pid").unlink(missing_ok=True)
    name, options = _access(data)
    settings = {
        "listen_addresses": "127.0.0.1",
        "port": identity.ports["postgres"],
        "unix_socket_directories": "",
        "max_connections": 300,
        "log_min_error_statement": "panic",
    }
    command = [str(programs / "postgres"), "-D", name, *(f"--{key}={value}" for key, value in settings.items())]
    return Program("postgres", command, signal.SIGINT, options)


def is_ready(identity: Identity) -> bool:
    try:
        psycopg.connect(identity.settings()["FARM_DATABASE_URL"], connect_timeout=3).close()
    except psycopg.OperationalError:
        return False
    return True
