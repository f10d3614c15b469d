"""Jobs that wait for other jobs. A trigger marks a wait as over when its source ends, and hands the output on."""

from collections.abc import Sequence
from dataclasses import dataclass

from farm.server.db import Row, Tx, as_json
from farm.server.jobs import records
from farm.spec.job import Failure

UPSTREAM = "upstream_failed"


@dataclass(frozen=True)
class Wait:
    position: int
    name: str
    source_id: str


def add(tx: Tx, waits: Sequence[tuple[str, Wait]]) -> None:
    """The caller has locked each source against ending."""
    if waits:
        tx.run(
            "INSERT INTO waits SELECT * FROM json_populate_recordset(NULL::waits, %(rows)s)",
            rows=as_json([vars(wait) | {"job_id": job_id} for job_id, wait in waits]),
        )


def with_news(tx: Tx, most: int) -> list[Row]:
    """Lock jobs of which a source has ended. One that is locked already keeps its news for the next call."""
    return tx.all(
        """SELECT j.* FROM (SELECT DISTINCT job_id FROM waits WHERE outcome IS NOT NULL ORDER BY 1) w,
           LATERAL (SELECT * FROM jobs WHERE id = w.job_id AND finished_at IS NULL FOR NO KEY UPDATE SKIP LOCKED) j
           LIMIT %(most)s""",
        most=most,
    )


def digest(tx: Tx, job_id: str) -> Failure | None:
    """Returns why the job must fail, if a source did. Otherwise it joins the queue once it waits for nothing."""
    over = tx.all("DELETE FROM waits WHERE job_id = %(id)s AND outcome IS NOT NULL RETURNING *", id=job_id)
    for wait in over:
        if wait["outcome"] != "succeeded":
            return _cause(wait)
    if over:
        tx.run(
            "UPDATE jobs SET not_before = now() WHERE id = %(id)s AND NOT EXISTS (SELECT FROM waits WHERE job_id = id)",
            id=job_id,
        )
        records.notify(tx, job_id)
    return None


def _cause(wait: Row) -> Failure:
    """Every job down a chain names the first that went wrong, so the message doesn't grow with the chain."""
    if (error := wait["error"]) and error["code"] == UPSTREAM:
        return Failure(**error)
    how = f"failed ({error['code']}): {error['message']}" if error else "was canceled or deleted."
    return Failure(code=UPSTREAM, message=f"It depends on {wait['source_id']}, which {how}")
