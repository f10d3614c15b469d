"""The record of objects. A key is recorded before it is written, and only a recorded key is ever deleted.

An object stays while a row of `HOLDERS` refers to it. Dropping a reference offers it to the sweep, by a trigger.
"""

import builtins
import hashlib
import io
import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import IO

from farm.server.db import Database, Tx
from farm.server.storage.bucket import Bucket
from farm.spec.errors import Unavailable

UPLOAD_SECONDS = 3600
PROBE_SECONDS = 60
HOLDERS = ("artifacts", "files", "holds", "loras", "models")
HELD = " OR ".join(f"EXISTS (SELECT FROM {table} h WHERE h.key = d.key)" for table in HOLDERS)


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
    """An attempt's object is safe until that attempt closes or hands it over; any other has an hour to be held."""
    tx.run(
        """INSERT INTO objects (key, job_id, attempt, sweep_at)
           VALUES (%(key)s, %(job)s, %(attempt)s, now() + make_interval(secs => %(grace)s))
           ON CONFLICT (key) DO UPDATE SET attempt = excluded.attempt, sweep_at = excluded.sweep_at""",
        key=key,
        job=job_id,
        attempt=attempt,
        grace=0 if job_id else UPLOAD_SECONDS,
    )


def record_content(tx: Tx, stored: StoredObject, job_id: str | None = None, attempt: int | None = None) -> None:
    """Record a key, with the size and the hash that reads of it are checked against."""
    record(tx, stored.key, job_id, attempt)
    tx.run("UPDATE objects SET bytes = %(bytes)s, content_sha256 = %(sha256)s WHERE key = %(key)s", **vars(stored))


def look_up(tx: Tx, keys: Collection[str]) -> dict[str, StoredObject]:
    """What is known of each key."""
    statement = "SELECT key, bytes, content_sha256 AS sha256 FROM objects WHERE key = ANY(%(keys)s)"
    known = {row["key"]: StoredObject(**row) for row in tx.all(statement, keys=list(keys))}
    return {key: known.get(key, StoredObject(key)) for key in keys}


def offer_to_sweep(tx: Tx, keys: Iterable[str]) -> None:
    """Have the next sweep delete those that nothing refers to."""
    tx.run("UPDATE objects SET sweep_at = now() WHERE key = ANY(%(keys)s)", keys=list(keys))


def hand_over(tx: Tx, keys: Iterable[str]) -> None:
    """In the transaction that refers to them. They can now go when they are dropped, however long the attempt runs."""
    tx.run("UPDATE objects SET attempt = NULL WHERE key = ANY(%(keys)s)", keys=list(keys))


def postpone(tx: Tx, key: str, seconds: float) -> None:
    tx.run(
        "UPDATE objects SET sweep_at = now() + make_interval(secs => %(wait)s) WHERE key = %(key)s",
        key=key,
        wait=seconds,
    )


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
        due = tx.all(
            """SELECT key FROM objects o WHERE sweep_at <= now() AND NOT EXISTS (
                   SELECT FROM attempts t WHERE (t.job_id, t.number) = (o.job_id, o.attempt) AND t.finished_at IS NULL)
               ORDER BY sweep_at LIMIT %(most)s FOR UPDATE SKIP LOCKED""",
            most=most,
        )
        # A second statement, so that it sees every reference committed before the rows were locked.
        judged = tx.all(
            f"""UPDATE objects o SET sweep_at = CASE WHEN NOT v.held THEN now() + interval '30 s' END,
                                    sha256 = CASE WHEN v.held THEN o.sha256 END
               FROM (SELECT key, {HELD} AS held FROM unnest(%(keys)s::text[]) d (key)) v
               WHERE o.key = v.key RETURNING o.key, o.sweep_at, v.held""",
            keys=[row["key"] for row in due],
        )
    for row in judged:
        if not row["held"]:
            bucket.delete(row["key"])
            with db.begin() as tx:
                # A late writer records its key again, which moves sweep_at and keeps the row for another sweep.
                tx.run("DELETE FROM objects WHERE key = %(key)s AND sweep_at = %(sweep_at)s", **row)
    return len(due) == most
