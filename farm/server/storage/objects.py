"""Reads objects back, and trusts them only if they have the size and the hash that the ledger recorded."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from farm.server.db import Database
from farm.server.storage import ledger
from farm.server.storage.bucket import Bucket, Check, carry_on
from farm.server.storage.ledger import StoredObject
from farm.spec.errors import NotFound

BUFFERED_BYTES = 2**21
"""An object up to this size is checked whole before any of it is passed on."""
STREAMS = 8


class Damaged(NotFound):
    """The bucket has other bytes than were written, which is as bad as having none."""

    def __init__(self) -> None:
        super().__init__("An object in the bucket is damaged. Restore it from a backup, or make it again.")


def download(bucket: Bucket, stored: StoredObject, path: Path, check: Check = carry_on) -> None:
    """Copy an object to a file. If it is missing or damaged, raise `NotFound` and leave no file."""
    bucket.download(stored.key, path, check)
    with path.open("rb") as file:
        found = StoredObject.of(stored.key, file)
    if not (stored.allows_size(found.bytes) and stored.allows_hash(found.sha256)):
        path.unlink()
        raise Damaged


def read(db: Database, bucket: Bucket, key: str) -> tuple[int, Iterable[bytes]]:
    """The length and the bytes of an object. Damage to a large one may show only as an error before its last chunk."""
    with db.read() as tx:
        stored = ledger.look_up(tx, [key])[key]
    length, chunks = stream(bucket, stored)
    if length <= BUFFERED_BYTES:
        return length, list(chunks)
    return length, chunks


def stream(bucket: Bucket, stored: StoredObject) -> tuple[int, Iterator[bytes]]:
    """The length and the bytes of an object. The last chunk is held back until the hash is known to be right."""
    length, chunks = bucket.read(stored.key)
    if not stored.allows_size(length):
        raise Damaged

    def checked() -> Iterator[bytes]:
        digest = hashlib.sha256()
        held_back = b""
        for chunk in chunks:
            if held_back:
                yield held_back
            digest.update(chunk)
            held_back = chunk
        if not stored.allows_hash(digest.hexdigest()):
            raise Damaged
        yield held_back

    return length, checked()


def is_intact(bucket: Bucket, stored: StoredObject) -> bool:
    """Read all of an object to learn whether it is as it was written."""
    try:
        for _ in stream(bucket, stored)[1]:
            pass
    except NotFound:
        return False
    return True


def find_damaged(bucket: Bucket, objects: Sequence[StoredObject], *, read_whole: bool) -> set[str]:
    """The keys of those that are missing or of the wrong size; with `read_whole`, of those with the wrong hash too."""

    def is_good(stored: StoredObject) -> bool:
        if read_whole:
            return is_intact(bucket, stored)
        size = bucket.size(stored.key)
        return size is not None and stored.allows_size(size)

    with ThreadPoolExecutor(STREAMS) as pool:
        verdicts = list(pool.map(is_good, objects))
    return {stored.key for stored, good in zip(objects, verdicts, strict=True) if not good}
