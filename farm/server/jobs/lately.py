"""An account's jobs in the order that they ended, which is not the order that they were submitted."""

from collections.abc import Iterable

from farm.server.db import ByIndex, Tx
from farm.server.jobs import records
from farm.server.jobs.records import JobRecord

LAST_ENDED = ByIndex("""
SELECT id FROM jobs WHERE account_id = %(account)s AND status = %(status)s AND finished_at IS NOT NULL
ORDER BY finished_at DESC LIMIT %(limit)s""")


def ended(tx: Tx, account_id: int, statuses: Iterable[str], limit: int) -> list[JobRecord]:
    """The last jobs to end with any of these statuses, latest first."""
    job_ids = []
    for status in statuses:
        job_ids += tx.all(str, LAST_ENDED, account=account_id, status=status, limit=limit)
    found = records.by_id(tx, job_ids).values()
    return sorted(found, key=lambda record: record.finished_at or record.created_at, reverse=True)[:limit]
