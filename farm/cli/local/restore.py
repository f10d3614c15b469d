"""Makes a new local farm from a backup. The folder appears only when the farm in it is whole."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from zipfile import ZipFile

import psycopg

from farm.cli.local import archive, garage, postgres
from farm.cli.local.archive import Manifest
from farm.cli.local.folder import Folder
from farm.cli.local.identity import BUCKET, Identity, with_free_ports
from farm.cli.local.programs import Say, ensure_programs
from farm.cli.local.servers import running_servers
from farm.spec.errors import SetupError


@dataclass(frozen=True)
class Restored:
    taken_at: datetime
    ended_invites: list[str]
    """Whom they were for."""


def restore(path: Path, folder: Folder, say: Say) -> Restored:
    """Check the whole backup, then build the farm beside its folder and move it into place."""
    _refuse_occupied(folder.path)
    with path.open("rb") as file:
        manifest = archive.verify(file, str(path))
        programs = ensure_programs(say)
        with ZipFile(file) as source, _draft_of(folder) as draft:
            try:
                ended_invites = _fill(draft, programs, source, manifest)
            except (psycopg.OperationalError, *garage.S3_ERRORS) as error:
                raise SetupError(
                    f"A server failed ({type(error).__name__}). Nothing was restored. Is the disk full?"
                ) from None
    return Restored(manifest.taken_at, ended_invites)


def _refuse_occupied(path: Path) -> None:
    if path.is_mount():
        raise SetupError(f"{path} is a mount point. Name a new folder inside it with --dir.")
    if path.exists() and any(path.iterdir()):
        raise SetupError(f"{path} is not empty, and a restore replaces nothing. Name a new folder with --dir.")


@contextmanager
def _draft_of(folder: Folder) -> Iterator[Folder]:
    """A private folder that takes the place of `folder` if the block succeeds, and is removed if it fails."""
    parent = folder.path.parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        draft = Folder(Path(tempfile.mkdtemp(dir=parent, prefix=".farm-restore-")))
    except OSError as error:
        raise SetupError(f"Can't write to {parent}: {error.strerror}. Choose a folder with --dir.") from None
    try:
        yield draft
        _refuse_occupied(folder.path)
        draft.path.rename(folder.path)  # The kernel too refuses to replace a folder that has files.
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)


def _fill(draft: Folder, programs: Path, source: ZipFile, manifest: Manifest) -> list[str]:
    """Load the database and the bucket. Returns the names of the invites that it ended."""
    # On other ports for now, so that no worker of the original farm joins a half-loaded database.
    identity = with_free_ports(manifest.identity.model_copy(update={"ports": {}}))
    with running_servers(programs, draft, identity):
        with source.open(archive.DUMP) as dump:
            postgres.load_dump(programs, identity, dump)
        _upload_objects(source, manifest, identity)
        ended_invites = _end_invites(identity)
        with postgres.connect(identity) as connection:
            connection.execute("ANALYZE")
    manifest.identity.save(draft)
    return ended_invites


def _upload_objects(source: ZipFile, manifest: Manifest, identity: Identity) -> None:
    with closing(garage.s3_client(identity)) as s3:
        for saved in manifest.objects:
            with source.open(saved.member) as content:
                s3.upload_fileobj(content, BUCKET, saved.key, ExtraArgs={"ContentType": saved.content_type})


def _end_invites(identity: Identity) -> list[str]:
    """Forget the invites, since their Postgres roles and S3 keys are in no backup."""
    with postgres.connect(identity) as connection:
        [(table,)] = connection.execute("SELECT to_regclass('invites')")
        if table is None:  # The first release had no invites.
            return []
        return [name for (name,) in connection.execute("DELETE FROM invites RETURNING name")]
