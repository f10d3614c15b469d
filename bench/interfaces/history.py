"""Fills a farm with the jobs, workers, models and usage that features are timed among, with no worker."""

import hashlib
import io

import psycopg

from farm.server.fleet import workers
from farm.server.jobs import transitions
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.lease import Lease
from farm.server.storage import ledger
from farm.server.storage.bucket import Bucket
from farm.spec.admin import Worker
from farm.spec.job import Metrics

FINISHED_JOBS = 10_000
QUEUED_JOBS = 1000
FLEET_SIZE = 10
"""A usual farm has this many workers, models, and accounts with a month of usage."""
ROWS_PER_TRANSACTION = 20_000
IDLE = {"state": "idle", "device": "cpu", "gpu_memory_mb": 0, "model": "demo", "notes": [], "unfit": {}}
COPIES = """
WITH made AS (
    INSERT INTO jobs (id, account_id, model, shape, work, request, priority, status, started_at, finished_at, attempt,
                      progress, metrics)
    SELECT 'job_' || left(md5(random()::text), 24), account_id, model, shape, work, request, 0, status, started_at,
           finished_at, attempt, progress, metrics
    FROM jobs, generate_series(1, %(count)s) WHERE id = %(like)s RETURNING id),
tried AS (INSERT INTO attempts
          SELECT id, number, worker, 0, started_at, finished_at, outcome FROM made, attempts WHERE job_id = %(like)s),
files AS (INSERT INTO artifacts
          SELECT id, role, part, position, key, facts FROM made, artifacts WHERE job_id = %(like)s)
SELECT id FROM made"""
USAGE = """
WITH users AS (INSERT INTO accounts (name, link_secret, webhook_secret)
               SELECT 'user ' || n, '', '' FROM generate_series(1, %(count)s) n RETURNING id)
INSERT INTO usage (account_id, model, day, gpu_seconds, succeeded)
SELECT id, 'demo', current_date - ago, 60, 1 FROM users, generate_series(0, 29) ago"""
MODELS = """
INSERT INTO models (name, source, options, preset, card)
SELECT 'model-' || n, source, options, false, card FROM models, generate_series(1, %(count)s) n
WHERE name = 'demo'"""


def fill(farm):
    fleet_size = FLEET_SIZE * farm.scale
    copy_job(farm, finished_job(farm), FINISHED_JOBS * farm.scale)
    copy_job(farm, farm.queued_job(), QUEUED_JOBS * farm.scale)
    with farm.site.db.begin() as tx:
        tx.run(USAGE, count=fleet_size)
        tx.run(MODELS, count=fleet_size)
        for number in range(fleet_size):
            workers.report(tx, Worker(id=f"worker-{number}", **IDLE), {}, 3600)
    # Autovacuum would do this in the middle of a measurement.
    with psycopg.connect(farm.site.env["FARM_DATABASE_URL"], autocommit=True) as connection:
        connection.execute("VACUUM ANALYZE")


def copy_job(farm, job_id, count):
    """Returns the copies' ids."""
    ids = []
    while len(ids) < count:
        with farm.site.db.begin(long=True) as tx:
            ids += tx.all(str, COPIES, like=job_id, count=min(ROWS_PER_TRANSACTION, count - len(ids)))
    return ids


def start_job(farm, job_id):
    with farm.site.db.begin() as tx:
        transitions.start(tx, [job_id], "bench", lease_seconds=600)
    return Lease(job_id, 1)


def finished_job(farm, content=b"clip", segments=0):
    """A job as a worker would leave it, with a poster."""
    lease = start_job(farm, farm.queued_job())
    bucket = Bucket(farm.site.settings)
    key = bucket.key(lease.job_id)
    bucket.upload(key, io.BytesIO(content))
    sha256 = hashlib.sha256(content).hexdigest()
    facts = {"content_type": "video/mp4", "bytes": len(content), "sha256": sha256}
    files = [Artifact("output", 0, key, facts), Artifact("poster", 0, key)]
    files += [Artifact("stream", part, key, {"seconds": 2, "longest": 2}) for part in range(segments)]
    with farm.site.db.begin() as tx:
        ledger.record_content(tx, ledger.StoredObject(key, len(content), sha256), lease.job_id, lease.attempt)
        transitions.succeed(tx, lease, files, Metrics(gpu_seconds=1))
    return lease.job_id
