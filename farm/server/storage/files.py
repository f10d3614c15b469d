"""Files that users upload, to name as a job's inputs."""

import hashlib
import os
from datetime import timedelta
from typing import IO

from farm.server.db import Database, Tx
from farm.server.storage import ledger
from farm.server.storage.bucket import Bucket
from farm.spec.admin import File
from farm.spec.errors import NotFound
from farm.spec.values import new_id


def store(
    db: Database,
    bucket: Bucket,
    account_id: int,
    content: IO[bytes],
    retention: timedelta | None,
    idempotency_key: str | None = None,
) -> File:
    """The same key and bytes give the same file, for as long as it exists."""
    file_id = _id_of(account_id, idempotency_key, content) if idempotency_key else new_id("file")
    key, size = bucket.key("files", new_id("file")), content.seek(0, os.SEEK_END)
    values = {"id": file_id, "account": account_id, "key": key, "size": size, "retention": retention}
    shown, expiry = "RETURNING id, bytes, expires_at", "now() + %(retention)s::interval"
    with db.begin() as tx:
        if row := tx.first(f"UPDATE files SET expires_at = {expiry} WHERE id = %(id)s {shown}", **values):
            return File(**row)
        ledger.record(tx, key)
    content.seek(0)
    bucket.upload(key, content)
    with db.begin() as tx:
        row = tx.one(
            f"""INSERT INTO files (id, account_id, key, bytes, expires_at)
                VALUES (%(id)s, %(account)s, %(key)s, %(size)s, {expiry})
                ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at {shown}""",
            **values,
        )
    return File(**row)


def _id_of(account_id: int, idempotency_key: str, content: IO[bytes]) -> str:
    digest = hashlib.sha256(f"{account_id}\0{idempotency_key}\0".encode())
    content.seek(0)
    while chunk := content.read(2**20):
        digest.update(chunk)
    return f"file_{digest.hexdigest()[:24]}"


def delete(tx: Tx, account_id: int, file_id: str) -> None:
    if not tx.run("DELETE FROM files WHERE id = %(id)s AND account_id = %(account)s", id=file_id, account=account_id):
        raise NotFound("There is no such file.")


def delete_expired(tx: Tx) -> None:
    tx.run("DELETE FROM files WHERE expires_at <= now()")
