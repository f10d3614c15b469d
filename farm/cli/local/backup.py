"""Saves a local farm to one file, as it was at one moment, whether it is running or stopped."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from zipfile import ZipFile

import psycopg

from farm.cli.local import archive, garage, postgres
from farm.cli.local.archive import Manifest, SavedObject
from farm.cli.local.folder import Folder
from farm.cli.local.identity import BUCKET, IDENTITY_FILE, Identity, load, read
from farm.cli.local.programs import Say, ensure_programs
from farm.cli.local.servers import running_servers
from farm.cli.local.sharing import join_or_run
from farm.spec.errors import SetupError, Unavailable

# The keeper's sweep skips an object whose row is locked, and this weakest lock stops no other write.
PIN_ALL = "SELECT count(*) FROM (SELECT FROM objects FOR KEY SHARE) pinned"
PROMISED = "SELECT key FROM artifacts WHERE role = 'output' UNION SELECT key FROM files"


@dataclass(frozen=True)
class Snapshot:
    id: str
    """PostgreSQL's name for it."""
    keys: list[str]
    """The objects that the database had recorded at that moment."""
    promised_keys: set[str]
    """Those of them that users can ask for, and that nothing can make again."""


def back_up(folder: Folder, path: Path, say: Say) -> None:
    """Write the backup. A stopped farm is not migrated, and none of its jobs starts."""
    if not (folder.path / IDENTITY_FILE).exists() or not (folder.path / "postgres").exists():
        raise SetupError(f"There is no farm in {folder.path}. Name its folder with --dir.")
    archive.refuse_existing(path)
    programs = ensure_programs(say)

    @contextmanager
    def run_servers() -> Iterator[dict[str, str]]:
        identity = load(folder)
        with running_servers(programs, folder, identity):
            yield identity.settings()

    try:
        with archive.create(path) as target, join_or_run(folder, run_servers, shareable=False):
            _write(target, programs, read(folder), say)
    except psycopg.errors.UndefinedTable:
        raise SetupError(f"The farm in {folder.path} has never finished starting, so it holds nothing.") from None
    except (psycopg.OperationalError, *garage.S3_ERRORS) as error:
        cause = type(error).__name__
        raise Unavailable(f"One of the farm's servers failed ({cause}). No backup was written. Try again.") from None


def _write(target: ZipFile, programs: Path, identity: Identity, say: Say) -> None:
    with postgres.connect(identity) as pins:
        pins.execute(PIN_ALL)
        taken_at = datetime.now(UTC)
        with _snapshot(identity) as snapshot:
            pins.execute(PIN_ALL)  # Those recorded between the first lock and the snapshot.
            with archive.add_member(target, archive.DUMP) as member:
                postgres.dump(programs, identity, snapshot.id, member)
        objects = list(_copy_objects(target, identity, snapshot.keys))
        # Leaving the block commits, which raises if the connection, and so the locks, were lost meanwhile.
    manifest = Manifest(taken_at=taken_at, identity=identity, objects=objects)
    target.writestr(archive.MANIFEST, manifest.model_dump_json())
    if lost := snapshot.promised_keys - {saved.key for saved in objects}:
        say(f"The bucket has lost {len(lost)} of the farm's outputs and uploads. `farm reconcile` lists them.")


@contextmanager
def _snapshot(identity: Identity) -> Iterator[Snapshot]:
    with postgres.connect(identity) as connection:
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        [(snapshot_id,)] = connection.execute("SELECT pg_export_snapshot()")
        keys = [key for (key,) in connection.execute("SELECT key FROM objects ORDER BY key")]
        promised_keys = {key for (key,) in connection.execute(PROMISED)}
        yield Snapshot(snapshot_id, keys, promised_keys)


def _copy_objects(target: ZipFile, identity: Identity, keys: list[str]) -> Iterator[SavedObject]:
    with closing(garage.s3_client(identity)) as s3:
        for number, key in enumerate(keys):
            try:
                found = s3.get_object(Bucket=BUCKET, Key=key)
            except s3.exceptions.NoSuchKey:
                continue  # A key is recorded before its object is written, and until after it is deleted.
            saved = SavedObject(member=f"objects/{number}", key=key, content_type=found["ContentType"])
            with closing(found["Body"]) as body, archive.add_member(target, saved.member) as member:
                shutil.copyfileobj(body, member, archive.CHUNK_BYTES)
            yield saved
