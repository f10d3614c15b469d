"""The record of objects. A key is recorded before it is written, and only a recorded key is ever deleted.

An object stays while a row of `HOLDERS` refers to it. Dropping a reference offers it to the sweep, by a trigger.
"""

import builtins
import hashlib
import io
import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import IO

from sqlalchemy import ColumnElement, Text, any_, delete, func, literal, select, update
from sqlalchemy.dialects.postgresql import ARRAY, insert

from farm.server.db import ByIndex, Database, Tx
from farm.server.db.schema import objects
from farm.server.storage.bucket import Bucket
from farm.spec.errors import Unavailable

UPLOAD_SECONDS = 3600
PROBE_SECONDS = 60
HOLDERS = ("artifacts", "files", "holds", "loras", "models")
HELD = " OR ".join(f"EXISTS (SELECT FROM {table} h WHERE h.key = d.key)" for table in HOLDERS)

LOCK_DUE = ByIndex("""
SELECT key FROM objects o WHERE sweep_at <= now() AND NOT EXISTS (
    SELECT FROM attempts t WHERE (t.job_id, t.number) = (o.job_id, o.attempt) AND t.finished_at IS NULL)
ORDER BY sweep_at LIMIT %(most)s FOR UPDATE SKIP LOCKED""")
# What is held leaves the sweep. The rest can no longer be found by hash, and comes up again if deleting it fails.
JUDGE = f"""
UPDATE objects o SET sweep_at = CASE WHEN NOT v.held THEN now() + interval '30 s' END,
                     sha256 = CASE WHEN v.held THEN o.sha256 END
FROM (SELECT key, {HELD} AS held FROM unnest(%(keys)s::text[]) d (key)) v
WHERE o.key = v.key RETURNING o.key, o.sweep_at, v.held"""


@dataclass(frozen=True)
class _Judged:
    key: str
    sweep_at: datetime | None
    held: bool


@dataclass(frozen=True)
class StoredObject:
    """What was written under a key. Of an object that an earlier release wrote, only the key is known."""

    key: str
    bytes: int | None = None
    sha256: str | None = None

    @staticmethod
    def of(key: str, content: IO[builtins.bytes]) -> "StoredObject":
        """Measure a file, and leave it at its start."""
        digest = hashlib.sha256()
        content.seek(0)
        while chunk := content.read(2**20):
            digest.update(chunk)
        size = content.tell()
        content.seek(0)
        return StoredObject(key, size, digest.hexdigest())

    def allows_size(self, size: int | None) -> bool:
        return self.bytes in (None, size)

    def allows_hash(self, sha256: str | None) -> bool:
        return self.sha256 in (None, sha256)


def record(tx: Tx, key: str, job_id: str | None = None, attempt: int | None = None) -> None:
    """Record a key that is about to be written.

    An attempt's object is safe until that attempt closes or hands it over. Any other has an hour to be held.
    """
    _upsert(tx, key, job_id, attempt)


def record_content(tx: Tx, stored: StoredObject, job_id: str | None = None, attempt: int | None = None) -> None:
    """Record a key, with the size and the hash that reads of it are checked against."""
    _upsert(tx, stored.key, job_id, attempt, bytes=stored.bytes, content_sha256=stored.sha256)


def _upsert(tx: Tx, key: str, job_id: str | None, attempt: int | None, **content: object) -> None:
    grace = timedelta(seconds=0 if job_id else UPLOAD_SECONDS)
    changes = {"attempt": attempt, "sweep_at": func.now() + grace, **content}
    statement = insert(objects).values(key=key, job_id=job_id, **changes)
    tx.run(statement.on_conflict_do_update(index_elements=[objects.c.key], set_=changes))


def look_up(tx: Tx, keys: Collection[str]) -> dict[str, StoredObject]:
    """What is known of each key."""
    columns = select(objects.c.key, objects.c.bytes, objects.c.content_sha256.label("sha256"))
    known = {stored.key: stored for stored in tx.all(StoredObject, columns.where(_key_among(keys)))}
    return {key: known.get(key, StoredObject(key)) for key in keys}


def offer_to_sweep(tx: Tx, keys: Iterable[str]) -> None:
    """Have the next sweep delete those that nothing refers to."""
    tx.run(update(objects).where(_key_among(keys)).values(sweep_at=func.now()))


def hand_over(tx: Tx, keys: Iterable[str]) -> None:
    """Let objects go once they are dropped, however long their attempt runs. This transaction must refer to them."""
    tx.run(update(objects).where(_key_among(keys)).values(attempt=None))


def postpone(tx: Tx, key: str, seconds: float) -> None:
    """Keep an object from the sweep for a while."""
    later = func.now() + timedelta(seconds=seconds)
    tx.run(update(objects).where(objects.c.key == key).values(sweep_at=later))


def _key_among(keys: Iterable[str]) -> ColumnElement[bool]:
    """The keys go as one array, since there may be more than a statement can have parameters."""
    return objects.c.key == any_(literal(list(keys), ARRAY(Text)))


def probe(db: Database, bucket: Bucket) -> None:
    """Write a tiny object and read it back, raising as any transfer would. The keeper sweeps it later."""
    token = secrets.token_hex(12)
    key = bucket.key("probes", token)
    with db.begin() as tx:
        record(tx, key)
        postpone(tx, key, PROBE_SECONDS)
    bucket.upload(key, io.BytesIO(token.encode()))
    _, chunks = bucket.read(key)
    if b"".join(chunks) != token.encode():
        raise Unavailable("The object store gave back other bytes than it was sent. Check its disks.")


def sweep(db: Database, bucket: Bucket, most: int = 200) -> bool:
    """Delete recorded objects that nothing refers to. Returns whether more may be waiting."""
    with db.begin() as tx:
        due = tx.all(str, LOCK_DUE, most=most)
        # A second statement, so that it sees every reference committed before the rows were locked.
        judged = tx.all(_Judged, JUDGE, keys=due)
    for row in judged:
        if row.held:
            continue
        bucket.delete(row.key)
        with db.begin() as tx:
            # A late writer records its key again, which moves sweep_at and keeps the row for another sweep.
            tx.run(delete(objects).where(objects.c.key == row.key, objects.c.sweep_at == row.sweep_at))
    return len(due) == most
