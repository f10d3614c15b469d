"""A job as it was at an event, with what its events have in common stored once.

A long video has an event for each window. If each held the request and every attempt, their size
together would grow with the square of its length.
"""

from pydantic import TypeAdapter
from sqlalchemy import Text, any_, literal, select
from sqlalchemy.dialects.postgresql import ARRAY

from farm.server.db import ByIndex, Row, Tx
from farm.server.db.schema import delivery_parts
from farm.server.jobs import records
from farm.server.jobs.records import ATTEMPT_COLUMNS, RECORD_FIELDS, JobRecord

RECORD = TypeAdapter(JobRecord)
ABSENT = dict.fromkeys(RECORD_FIELDS) | {"account_id": 0, "seq": 0}
"""What stands for a field that an earlier release's snapshot lacks. A new field that may be None needs nothing here."""

STORE_PARTS = f"""
WITH request AS (
    SELECT 'request ' || encode(sha256(convert_to(request::text, 'UTF8')), 'hex') AS name, request AS content
    FROM jobs WHERE id = %(id)s),
stored AS (
    INSERT INTO delivery_parts (subject, job_id, name, content)
    SELECT %(id)s, %(id)s, name, content FROM request
    UNION ALL
    SELECT %(id)s, %(id)s, 'attempt ' || number, to_json(a)
    FROM (SELECT {ATTEMPT_COLUMNS} FROM attempts WHERE job_id = %(id)s AND finished_at IS NOT NULL) a
    ON CONFLICT DO NOTHING)
SELECT name FROM request"""

FORGET = ByIndex("""
DELETE FROM delivery_parts WHERE (subject, name) IN (
    SELECT subject, name FROM delivery_parts p
    WHERE job_id IS NULL AND NOT EXISTS (SELECT FROM deliveries WHERE subject = p.subject OFFSET 0)
    LIMIT 5000 FOR UPDATE SKIP LOCKED)""")


def take(tx: Tx, account_id: int, job_id: str) -> Row:
    """The job's record, less its shared parts. The caller has locked the job's row."""
    record = records.get(tx, account_id, job_id)
    request_name = tx.one(str, STORE_PARTS, id=job_id)
    open_attempts = [attempt for attempt in record.attempts if attempt["finished_at"] is None]
    ended_numbers = [attempt["number"] for attempt in record.attempts if attempt["finished_at"]]
    shared = {"request": request_name, "last_attempt": max(ended_numbers, default=0)}
    return vars(record) | {"request": None, "attempts": open_attempts, "shared": shared}


def restore(tx: Tx, snapshot: Row) -> JobRecord:
    """The whole record. A snapshot that an earlier release stored shares no parts, and may lack newer fields."""
    if "shared" in snapshot:
        snapshot = _with_shared_parts(tx, snapshot)
    return RECORD.validate_python(ABSENT | snapshot)


def _with_shared_parts(tx: Tx, snapshot: Row) -> Row:
    shared = snapshot["shared"]
    attempt_names = [f"attempt {number}" for number in range(1, shared["last_attempt"] + 1)]
    names = literal([shared["request"], *attempt_names], ARRAY(Text))
    of_job = select(delivery_parts).where(delivery_parts.c.subject == snapshot["id"])
    rows = tx.all(dict, of_job.where(delivery_parts.c.name == any_(names)))
    parts = {row["name"]: row["content"] for row in rows}
    ended_since = [parts[name] for name in attempt_names if name in parts]
    # One that was open at the event may have ended since, and is shown as it then was.
    by_number = {attempt["number"]: attempt for attempt in ended_since + snapshot["attempts"]}
    attempts = [by_number[number] for number in sorted(by_number)]
    return snapshot | {"request": parts[shared["request"]], "attempts": attempts}


def forget_unused(tx: Tx) -> None:
    """Delete the parts of deleted jobs that have no delivery left."""
    tx.run(FORGET)
