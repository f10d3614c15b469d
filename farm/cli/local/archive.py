"""The file that `farm backup` writes: a zip of a manifest, the database's dump and the bucket's objects.

A zip has a checksum for each member and its index at the end, so both damage and a missing end show.
"""

import lzma
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile

from farm.cli.local.identity import Identity
from farm.spec.errors import SetupError
from farm.spec.values import Value

FORMAT = 1
MANIFEST = "manifest.json"
DUMP = "database.dump"
CHUNK_BYTES = 2**20
DAMAGE = (BadZipFile, EOFError, KeyError, OSError, RuntimeError, ValueError, lzma.LZMAError, zlib.error)
"""What zipfile raises, depending on which bytes are wrong."""


class SavedObject(Value):
    member: str
    """Its name in the zip."""
    key: str
    content_type: str


class Format(Value):
    """The part of the manifest that no release changes."""

    format: int = FORMAT


class Manifest(Format):
    taken_at: datetime
    identity: Identity
    objects: list[SavedObject]


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise SetupError(f"{path} exists already. Give the backup a new name.")


@contextmanager
def create(path: Path) -> Iterator[ZipFile]:
    """Write a new archive that only its owner can read. It gets its name once it is whole and on the disk."""
    try:
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".farm-backup-", suffix=".part")
    except OSError as error:
        raise SetupError(f"Can't write to {path.parent}: {error.strerror}. Choose another folder.") from None
    try:
        with os.fdopen(descriptor, "wb") as file:
            with ZipFile(file, "w") as archive:
                yield archive
            file.flush()
            os.fsync(file.fileno())
        path.touch(0o600, exist_ok=False)  # The rename alone would replace a file that was made meanwhile.
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def add_member(archive: ZipFile, name: str) -> IO[bytes]:
    """Open a new member for writing. It may grow past 4 GB."""
    return archive.open(name, "w", force_zip64=True)


def verify(file: IO[bytes], name: str) -> Manifest:
    """Read a whole archive and return its manifest, or say that it is damaged."""
    try:
        with ZipFile(file) as archive:
            manifest = _read_manifest(archive, name)
            for member in [DUMP, *(saved.member for saved in manifest.objects)]:
                _read_to_end(archive, member)
    except DAMAGE:
        raise SetupError(
            f"{name} is damaged, cut short or not made by `farm backup`. Nothing was restored. Try another copy."
        ) from None
    return manifest


def _read_manifest(archive: ZipFile, name: str) -> Manifest:
    text = archive.read(MANIFEST)
    if Format.model_validate_json(text).format > FORMAT:
        raise SetupError(f"A newer release of diffusion-farm made {name}. Upgrade this one.")
    return Manifest.model_validate_json(text)


def _read_to_end(archive: ZipFile, member: str) -> None:
    """Have zipfile compare a member's checksum, which it does at the last byte."""
    with archive.open(member) as content:
        while content.read(CHUNK_BYTES):
            pass
