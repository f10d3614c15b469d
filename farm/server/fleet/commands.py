"""Commands to workers. Each is a row until its worker has carried it out, so a lost broadcast only delays it."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from sqlalchemy import bindparam, delete, exists, func, insert, select, update

from farm.server.db import Tx
from farm.server.db.schema import commands, files, workers
from farm.server.storage.bucket import Bucket
from farm.spec.errors import NotFound
from farm.spec.fleet import Action, Command
from farm.spec.values import new_id

KEPT_DAYS = 7
ABSENCE = timedelta(minutes=1)
"""How long a worker that is only cut off has to come back for its commands."""
LISTED = 20

PENDING = (
    select(commands.c.id, commands.c.account_id, commands.c.action, commands.c.model)
    .where(commands.c.worker == bindparam("worker_id"), commands.c.finished_at.is_(None))
    .order_by(commands.c.seq)
)
WITH_TRACE = select(commands, files.c.key.label("trace_key")).outerjoin(files, files.c.id == commands.c.file_id)


@dataclass(frozen=True)
class Order:
    """A command as its worker reads it."""

    id: str
    account_id: int
    action: Action
    model: str | None


@dataclass(frozen=True)
class Answer:
    id: str
    error: str | None = None
    file_id: str | None = None


@dataclass(frozen=True)
class CommandRow:
    id: str
    worker: str
    action: Action
    model: str | None
    error: str | None
    created_at: datetime
    finished_at: datetime | None
    trace_key: str | None

    @property
    def status(self) -> Literal["pending", "done", "failed"]:
        if self.finished_at is None:
            return "pending"
        return "done" if self.error is None else "failed"


def give(tx: Tx, account_id: int, worker_id: str, action: Action, model: str | None = None) -> str:
    """Record a command for a worker, and return its id."""
    command_id = new_id("cmd")
    tx.run(insert(commands).values(id=command_id, account_id=account_id, worker=worker_id, action=action, model=model))
    return command_id


def pending(tx: Tx, worker_id: str) -> list[Order]:
    return tx.all(Order, PENDING, worker_id=worker_id)


def answer(tx: Tx, given: Answer) -> None:
    finished = update(commands).values(finished_at=func.now(), error=given.error, file_id=given.file_id)
    tx.run(finished.where(commands.c.id == given.id))


def get(tx: Tx, command_id: str) -> CommandRow:
    if row := tx.first(CommandRow, WITH_TRACE.where(commands.c.id == command_id)):
        return row
    raise NotFound("There is no such command.")


def latest(tx: Tx, worker_id: str) -> list[CommandRow]:
    newest_first = WITH_TRACE.where(commands.c.worker == worker_id).order_by(commands.c.seq.desc())
    return tx.all(CommandRow, newest_first.limit(LISTED))


def shown(row: CommandRow, bucket: Bucket, link_seconds: int) -> Command:
    trace_url = bucket.link(row.trace_key, link_seconds, f"{row.id}.json.gz") if row.trace_key else None
    return Command(**vars(row), status=row.status, trace_url=trace_url)


def tidy(tx: Tx) -> None:
    """Delete old commands, and fail those whose workers have gone."""
    tx.run(delete(commands).where(commands.c.finished_at < func.now() - timedelta(days=KEPT_DAYS)))
    worker_is_there = exists().where(
        workers.c.id == commands.c.worker,
        workers.c.state != "stopped",
        workers.c.alive_until > func.now() - ABSENCE,
    )
    tx.run(
        update(commands)
        .where(commands.c.finished_at.is_(None), ~worker_is_there)
        .values(finished_at=func.now(), error="The worker stopped before carrying it out.")
    )
