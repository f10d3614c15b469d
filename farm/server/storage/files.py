"""Files that users upload, or send inside a request, to name as a job's inputs."""

import hashlib
from collections.abc import Mapping
from datetime import timedelta
from typing import IO

from farm.server.db import Database, Tx, as_json
from farm.server.storage import ledger
from farm.server.storage.bucket import Bucket
from farm.server.storage.ledger import StoredObject
from farm.spec.admin import File
from farm.spec.errors import NotFound
from farm.spec.values import new_id

EXPIRY = "now() + %(retention)s::interval"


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
            file, key = earlier
            _mend(db, bucket, key, content)
            return file
    else:
        file_id = new_id("file")
    stored = write(db, bucket, content)
    with db.begin() as tx:
        (file,) = add(tx, account_id, {file_id: stored}, retention)
    return file


def write(db: Database, bucket: Bucket, content: IO[bytes]) -> StoredObject:
    """Put the content of a file in the bucket. It is swept unless `add` follows."""
    stored = StoredObject.of(bucket.key("files", new_id("file")), content)
    with db.begin() as tx:
        ledger.record_content(tx, stored)
    bucket.upload(stored.key, content)
    return stored


def add(tx: Tx, account_id: int, written: Mapping[str, StoredObject], retention: timedelta | None) -> list[File]:
    """Make files of written objects, which are given by file id."""
    rows = tx.all(
        f"""INSERT INTO files (id, account_id, key, bytes, expires_at)
            SELECT id, %(account)s, key, bytes, {EXPIRY}
            FROM json_to_recordset(%(files)s) AS new (id text, key text, bytes bigint)
            ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at RETURNING id, bytes, expires_at""",
        account=account_id,
        retention=retention,
        files=as_json([{"id": file_id, **vars(stored)} for file_id, stored in written.items()]),
    )
    return [File(**row) for row in rows]


def _renew(tx: Tx, file_id: str, retention: timedelta | None) -> tuple[File, str] | None:
    """Start a file's retention again. Returns the file and its key, if there is one."""
    statement = f"UPDATE files SET expires_at = {EXPIRY} WHERE id = %(id)s RETURNING id, bytes, expires_at, key"
    row = tx.first(statement, id=file_id, retention=retention)
    return (File(**row), row["key"]) if row else None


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
    tx.run(
        "INSERT INTO job_files (job_id, file_id) SELECT * FROM unnest(%(jobs)s::text[], %(files)s::text[])",
        jobs=list(job_of_file.values()),
        files=list(job_of_file),
    )


def share_with_retries(tx: Tx, retry_ids: list[str]) -> None:
    """Keep the files that a job brought until its retry is deleted too."""
    tx.run(
        """INSERT INTO job_files (job_id, file_id)
           SELECT j.id, f.id FROM jobs j JOIN job_files t ON t.job_id = j.retry_of JOIN files f ON f.id = t.file_id
           WHERE j.id = ANY(%(ids)s) FOR KEY SHARE OF f""",
        ids=retry_ids,
    )


def delete(tx: Tx, account_id: int, file_id: str) -> None:
    if not tx.run("DELETE FROM files WHERE id = %(id)s AND account_id = %(account)s", id=file_id, account=account_id):
        raise NotFound("There is no such file.")


def delete_expired(tx: Tx) -> None:
    tx.run("DELETE FROM files WHERE expires_at <= now()")
