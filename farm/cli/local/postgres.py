"""A private PostgreSQL, on loopback only and behind a password: starting it, dumping it and loading a dump."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import psycopg

from farm.cli.local.children import Program
from farm.cli.local.folder import Folder
from farm.cli.local.identity import Identity
from farm.spec.errors import SetupError

CONNECT_SECONDS = 3
LOCK_SECONDS = 60
INITDB_SECONDS = 600


def _data_access(data: Path) -> tuple[str, dict[str, Any]]:
    """The path by which PostgreSQL reaches its data, and the arguments for Popen that start it there.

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
    """Make the data folder. It is built beside its place, so that an interrupted start leaves nothing half made."""
    draft = data.with_suffix(".new")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(0o700)
    name, options = _data_access(draft)
    # With no terminal, initdb reads the password and its confirmation from standard input.
    flags = ["--username=farm", "--auth=scram-sha-256", "--pwprompt", "--encoding=UTF8", "--no-locale"]
    remedy = "Choose another folder with --dir."
    try:
        done = subprocess.run(
            [programs / "initdb", "-D", name, *flags],
            input=f"{password}\n{password}\n",
            capture_output=True,
            text=True,
            start_new_session=True,
            timeout=INITDB_SECONDS,
            **options,
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"PostgreSQL did not create {data} in {INITDB_SECONDS} s. {remedy}") from None
    if done.returncode:
        raise SetupError(f"PostgreSQL could not create {data}. {remedy}\n{done.stderr}")
    draft.rename(data)


def program(programs: Path, folder: Folder, identity: Identity) -> Program:
    data = folder.path / "postgres"
    if not data.exists():
        _initialise(programs, data, identity.postgres_password)
    # The folder's lock shows that no other server is on this data; a stale id here could pass for a live one.
    (data / "postmaster.pid").unlink(missing_ok=True)
    name, options = _data_access(data)
    settings = {
        "listen_addresses": "127.0.0.1",
        "port": identity.ports["postgres"],
        "unix_socket_directories": "",
        "max_connections": 300,
        "log_min_error_statement": "panic",
    }
    command = [str(programs / "postgres"), "-D", name, *(f"--{key}={value}" for key, value in settings.items())]
    return Program("postgres", command, stop_signal=signal.SIGINT, options=options)


def connect(identity: Identity) -> psycopg.Connection[Any]:
    """A plain connection, whose transaction may stay open for as long as a backup takes."""
    return psycopg.connect(
        identity.database_url,
        connect_timeout=CONNECT_SECONDS,
        application_name="farm backup",
        options=f"-c lock_timeout={LOCK_SECONDS}s",
    )


def is_ready(identity: Identity) -> bool:
    try:
        connect(identity).close()
    except psycopg.OperationalError:
        return False
    return True


def dump(programs: Path, identity: Identity, snapshot: str, target: IO[bytes]) -> None:
    """Write the database as it was at an exported snapshot."""
    flags = ["--format=custom", f"--snapshot={snapshot}", f"--lock-wait-timeout={LOCK_SECONDS}s"]
    with _tool(programs / "pg_dump", flags, identity) as (_, output):
        shutil.copyfileobj(output, target)


def load_dump(programs: Path, identity: Identity, source: IO[bytes]) -> None:
    """Fill an empty database. The dump's grants are left out, since they name the roles of invites."""
    flags = ["--no-owner", "--no-acl", "--single-transaction"]
    with _tool(programs / "pg_restore", flags, identity) as (feed, _), suppress(BrokenPipeError), feed:
        shutil.copyfileobj(source, feed)


@contextmanager
def _tool(path: Path, flags: list[str], identity: Identity) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Run one of PostgreSQL's programs on the database. Yields its input and output, and raises if it fails."""
    address = f"postgresql://farm@127.0.0.1:{identity.ports['postgres']}/postgres"
    # Other users can read a command line, but not the environment.
    env = {"PGPASSWORD": identity.postgres_password, "PGCONNECT_TIMEOUT": "30"}
    command = [str(path), f"--dbname={address}", *flags]
    with tempfile.TemporaryFile() as errors:
        pipe = subprocess.PIPE
        with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=errors) as process:
            assert process.stdin and process.stdout
            yield process.stdin, process.stdout
        if process.returncode:
            errors.seek(0)
            cause = errors.read(2000).decode(errors="replace").strip()
            raise SetupError(f"{path.name} failed, so nothing was made. Mend this and try again:\n{cause}")
