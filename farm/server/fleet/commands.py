"""Commands to workers. Each is a row until its worker has carried it out, so a lost broadcast only delays it."""

from dataclasses import dataclass

from farm.server.db import Row, Tx
from farm.server.fleet import workers
from farm.server.models import registry
from farm.server.storage.bucket import Bucket
from farm.spec.errors import NotFound
from farm.spec.fleet import Action, Command
from farm.spec.values import new_id

KEPT_DAYS = 7
SHOWN = """SELECT c.*, (SELECT key FROM files WHERE id = c.file_id) AS key,
           CASE WHEN finished_at IS NULL THEN 'pending' WHEN error IS NULL THEN 'done' ELSE 'failed' END AS status
           FROM commands c"""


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


def give(tx: Tx, account_id: int, worker: str, action: Action, model: str | None = None) -> str:
    command_id = new_id("cmd")
    tx.run(
        """INSERT INTO commands (id, account_id, worker, action, model)
           VALUES (%(id)s, %(account)s, %(worker)s, %(action)s, %(model)s)""",
        id=command_id,
        account=account_id,
        worker=workers.get(tx, worker).id,
        action=action,
        model=model and registry.get(tx, model).name,
    )
    return command_id


def pending(tx: Tx, worker: str) -> list[Order]:
    rows = tx.all(
        "SELECT id, account_id, action, model FROM commands WHERE worker = %(id)s AND finished_at IS NULL ORDER BY seq",
        id=worker,
    )
    return [Order(**row) for row in rows]


def answer(tx: Tx, given: Answer) -> None:
    tx.run(
        "UPDATE commands SET finished_at = now(), error = %(error)s, file_id = %(file_id)s WHERE id = %(id)s",
        **vars(given),
    )


def get(tx: Tx, command_id: str) -> Row:
    if row := tx.first(f"{SHOWN} WHERE id = %(id)s", id=command_id):
        return row
    raise NotFound("There is no such command.")


def latest(tx: Tx, worker: str) -> list[Row]:
    return tx.all(f"{SHOWN} WHERE worker = %(id)s ORDER BY seq DESC LIMIT 20", id=worker)


def shown(row: Row, bucket: Bucket, link_seconds: int) -> Command:
    return Command(**row, trace_url=row["key"] and bucket.link(row["key"], link_seconds, f"{row['id']}.json.gz"))


def tidy(tx: Tx) -> None:
    """A worker that is only cut off gets a minute to come back for its commands."""
    tx.run(f"DELETE FROM commands WHERE finished_at < now() - interval '{KEPT_DAYS} days'")
    tx.run(
        """UPDATE commands c SET finished_at = now(), error = 'The worker stopped before carrying it out.'
           WHERE finished_at IS NULL AND NOT EXISTS (SELECT FROM workers WHERE id = c.worker
               AND state <> 'stopped' AND alive_until > now() - interval '1 min')"""
    )
