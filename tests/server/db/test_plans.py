"""The queue's statements read a few rows, not the backlog, while the statistics still say that there is none."""

import pytest

from farm.server.jobs import claim, records, transitions
from farm.server.queue import lanes
from tests.support.fake_worker import FakeWorker

pytestmark = pytest.mark.slow

BACKLOG = 10_000
ADD_BACKLOG = """
INSERT INTO jobs (id, account_id, model, shape, request, priority)
SELECT 'job_' || n, account_id, model, shape, request, 0
FROM (SELECT * FROM jobs LIMIT 1) j, generate_series(1, %(count)s) n"""
# The counts are of this connection since it last reported, and it doesn't report within a transaction.
ROWS_READ = """
SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
WHERE oid = 'jobs'::regclass OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = 'jobs'::regclass)"""


def claim_one(tx):
    [lane] = lanes.open_to(tx, 0)
    assert claim.take(tx, claim.Claimant("worker", 0, 60), lane)


def claim_two(tx):
    [lane] = lanes.open_to(tx, 0)
    assert claim.take(tx, claim.Claimant("worker", 0, 60), lane, most=2)


def read_status(tx):
    assert records.by_id(tx, ["job_first"])


def list_newest(tx):
    assert records.selected(tx, records.Selection(account_id=1), 20)


def list_next_up(tx):
    assert records.next_up(tx, 1, 20)


def sweep(tx):
    transitions.expire_leases(tx, 0)
    transitions.fail_overdue(tx)


OPERATIONS = [claim_one, claim_two, read_status, list_newest, list_next_up, sweep]


def rows_read_by(site, operation):
    with site.db.begin() as tx:
        before = tx.one(int, ROWS_READ)
        operation(tx)
        return tx.one(int, ROWS_READ) - before


def test_plans_that_were_made_for_a_few_jobs_do_not_read_a_backlog(site):
    worker = FakeWorker(site)
    for _ in range(40):
        worker.submit()
    with site.db.read() as tx:
        tx.run("DELETE FROM job_texts WHERE seq = 1; UPDATE jobs SET id = 'job_first' WHERE seq = 1")
        tx.run("ALTER TABLE jobs SET (autovacuum_enabled = false); ANALYZE")
    for operation in OPERATIONS * 12:  # often enough for Postgres to settle on one plan for each statement
        worker.do(operation)

    with site.db.connect() as another_process:
        another_process.execute(ADD_BACKLOG, {"count": BACKLOG})
    rows_read = {operation.__name__: rows_read_by(site, operation) for operation in OPERATIONS}
    assert 0 < max(rows_read.values()) < BACKLOG / 2, rows_read
