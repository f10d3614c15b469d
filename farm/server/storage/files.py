"""Files that users upload, or send inside a request, to name as a job's inputs."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import IO

from sqlalchemy import func, select, update

from farm.server.db import ByIndex, Database, Tx, as_json
from farm.server.db.schema import files, job_files, jobs
from farm.server.storage import formats, ledger
from farm.server.storage.bucket import Bucket
from farm.server.storage.ledger import StoredObject
from farm.spec.admin import File
from farm.spec.errors import NotFound
from farm.spec.values import new_id

EXPIRED_AT_ONCE = 500
DELETE_EXPIRED = ByIndex(f"""
DELETE FROM files WHERE id = ANY(ARRAY(
    SELECT id FROM files WHERE expires_at <= now() LIMIT {EXPIRED_AT_ONCE} FOR UPDATE SKIP LOCKED))""")

# These two are SQL because a batch may bring more files than a statement can have parameters.
ADD_MANY = """
INSERT INTO files (id, account_id, key, bytes, format, expires_at)
SELECT id, %(account)s, key, bytes, format, now() + %(retention)s::interval
FROM json_to_recordset(%(files)s) AS new (id text, key text, bytes bigint, format text)
ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at RETURNING id, bytes, expires_at"""
TIE_MANY = "INSERT INTO job_files (job_id, file_id) SELECT * FROM unnest(%(jobs)s::text[], %(files)s::text[])"


@dataclass(frozen=True)
class Written:
    """Content that is in the bucket, and is no file yet."""

    key: str
    bytes: int | None
    format: str


@dataclass(frozen=True)
class _FileRow:
    key: str
    bytes: int
    expires_at: datetime | None


@dataclass(frozen=True)
class Listed:
    id: str
    bytes: int
    expires_at: datetime | None
    seq: int


def store(
    db: Database,
    bucket: Bucket,
    account_id: int,
    content: IO[bytes],
    retention: timedelta | None,
    idempotency_key: str | None = None,
) -> File:
    """Make a file. The same idempotency key and bytes give the same file, for as long as it exists."""
    if idempotency_key:
        file_id = _id_of(account_id, idempotency_key, content)
        with db.begin() as tx:
            earlier = _renew(tx, file_id, retention)
        if earlier:
            _mend(db, bucket, earlier.key, content)
            return File(id=file_id, bytes=earlier.bytes, expires_at=earlier.expires_at)
    else:
        file_id = new_id("file")
    written = write(db, bucket, content)
    with db.begin() as tx:
        (file,) = add(tx, account_id, {file_id: written}, retention)
    return file


def write(db: Database, bucket: Bucket, content: IO[bytes]) -> Written:
    """Put the content of a file in the bucket. It is swept unless `add` follows."""
    file_format = formats.format_of(content)
    stored = StoredObject.of(bucket.key("files", new_id("file")), content)
    with db.begin() as tx:
        ledger.record_content(tx, stored)
    bucket.upload(stored.key, content)
    return Written(stored.key, stored.bytes, file_format)


def add(tx: Tx, account_id: int, written: Mapping[str, Written], retention: timedelta | None) -> list[File]:
    """Make files of written objects, which are given by file id."""
    new = [{"id": file_id} | vars(file) for file_id, file in written.items()]
    return tx.all(File, ADD_MANY, account=account_id, retention=retention, files=as_json(new))


def _renew(tx: Tx, file_id: str, retention: timedelta | None) -> _FileRow | None:
    """Start a file's retention again, if there is such a file."""
    expiry = None if retention is None else func.now() + retention
    statement = update(files).where(files.c.id == file_id).values(expires_at=expiry)
    return tx.first(_FileRow, statement.returning(files))


def _mend(db: Database, bucket: Bucket, key: str, content: IO[bytes]) -> None:
    """Write a file's content again, in case the bucket has lost or damaged it."""
    stored = StoredObject.of(key, content)
    bucket.upload(key, content)
    with db.begin() as tx:  # afterwards, since the file may have been deleted and swept meanwhile
        ledger.record_content(tx, stored)


def _id_of(account_id: int, idempotency_key: str, content: IO[bytes]) -> str:
    digest = hashlib.sha256(f"{account_id}\0{idempotency_key}\0".encode())
    content.seek(0)
    while chunk := content.read(2**20):
        digest.update(chunk)
    return f"file_{digest.hexdigest()[:24]}"


def tie_to_jobs(tx: Tx, job_of_file: Mapping[str, str]) -> None:
    """Have each of these files deleted with its job."""
    tx.run(TIE_MANY, jobs=list(job_of_file.values()), files=list(job_of_file))


def share_with_retries(tx: Tx, retry_ids: list[str]) -> None:
    """Keep the files that a job brought until its retry is deleted too."""
    brought = (
        select(jobs.c.id, files.c.id)
        .join_from(jobs, job_files, job_files.c.job_id == jobs.c.retry_of)
        .join(files, files.c.id == job_files.c.file_id)
        .where(jobs.c.id.in_(retry_ids))
        .with_for_update(read=True, key_share=True, of=files)
    )
    tx.run(job_files.insert().from_select(["job_id", "file_id"], brought))


def page(tx: Tx, account_id: int, after: Listed | None, limit: int) -> list[Listed]:
    """An account's files, newest first."""
    statement = select(files).where(files.c.account_id == account_id).order_by(files.c.seq.desc()).limit(limit)
    if after:
        statement = statement.where(files.c.seq < after.seq)
    return tx.all(Listed, statement)


def delete(tx: Tx, account_id: int, file_id: str) -> None:
    if not tx.run(files.delete().where(files.c.id == file_id, files.c.account_id == account_id)):
        raise NotFound("There is no such file.")


def delete_expired(tx: Tx) -> bool:
    """Delete some files whose retention is over. Returns whether more may be waiting."""
    return tx.run(DELETE_EXPIRED) == EXPIRED_AT_ONCE
