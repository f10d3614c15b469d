"""The list of an account's batches."""

from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import exists, select

from farm.server.db import Tx
from farm.server.db.schema import batches, jobs
from farm.spec.errors import NotFound


@dataclass(frozen=True)
class BatchRow:
    id: str
    seq: int
    created_at: datetime


def page(tx: Tx, account_id: int, limit: int, before: int | None) -> list[BatchRow]:
    """List batches, newest first, less any with no jobs: a row stays if the last two were deleted at once."""
    statement = select(batches).where(
        batches.c.account_id == account_id, exists().where(jobs.c.batch_id == batches.c.id)
    )
    if before is not None:
        statement = statement.where(batches.c.seq < before)
    return tx.all(BatchRow, statement.order_by(batches.c.seq.desc()).limit(limit))


def seq_of(tx: Tx, account_id: int, batch_id: str | None) -> int | None:
    """Where a page goes on from, given the `after` that a user sent."""
    if not batch_id:
        return None
    seq = tx.first(int, select(batches.c.seq).where(batches.c.id == batch_id, batches.c.account_id == account_id))
    if seq is None:
        raise NotFound("The batch named by `after` doesn't exist.", "after")
    return seq
