"""What workers ask of a job before one helps another with it."""

from collections.abc import Collection

from sqlalchemy import exists, select

from farm.server.db import Tx
from farm.server.db.schema import attempts
from farm.server.jobs import parts
from farm.server.jobs.lease import Lease


def is_held_by(tx: Tx, lease: Lease, worker: str) -> bool:
    """Whether that worker has the attempt open, in this farm."""
    found = exists().where(
        attempts.c.job_id == lease.job_id,
        attempts.c.number == lease.attempt,
        attempts.c.worker == worker,
        attempts.c.finished_at.is_(None),
    )
    return tx.one(bool, select(found))


def unfinished_parts(tx: Tx, job_id: str) -> list[int]:
    return [part.number for part in parts.of(tx, job_id) if not part.done]


def helpers_allowed(gpus: int, part: int, unfinished: Collection[int]) -> int:
    """How many helpers a part may have, so that a job's parts and helpers together use at most `gpus`.

    The unfinished parts share the GPUs evenly, whether or not they have started. A part's share only grows as others
    finish, so workers that read `unfinished` at different times still keep to the cap.
    """
    sharers = sorted({part, *unfinished})
    share, left_over = divmod(gpus, len(sharers))
    if sharers.index(part) < left_over:
        share += 1
    return max(0, share - 1)
