"""Reads and claims with a long history and a long queue, and at a tenth of that size.

./run python -m bench.fleet.large
"""

from bench.command_line import read_options
from bench.fleet.claiming import claim_next
from bench.fleet.side_by_side import side_by_side
from bench.timing import median_ms, sample, say, seconds_of

ACCOUNTS = 10
MODELS = ["demo", "sdxl", "wan2.2-5b"]
ROWS_PER_TRANSACTION = 50_000
SAMPLES = 41

COPIES = """
WITH made AS (
    INSERT INTO jobs (id, account_id, model, shape, work, request, priority, status, started_at, finished_at, attempt)
    SELECT 'job_' || left(md5(random()::text), 24), (%(accounts)s::bigint[])[1 + n %% %(account_count)s],
           (%(models)s::text[])[1 + n %% 3], shape, work, request, 0, %(status)s, %(ended)s::timestamptz,
           %(ended)s::timestamptz, (%(ended)s::timestamptz IS NOT NULL)::int
    FROM jobs, generate_series(1, %(count)s) n WHERE id = %(like)s RETURNING id, status),
done AS (SELECT id FROM made WHERE status = 'succeeded'),
tried AS (INSERT INTO attempts (job_id, number, worker, checkpoint_before, finished_at, outcome)
          SELECT id, 1, 'worker', 0, now(), 'succeeded' FROM done),
stored AS (INSERT INTO objects (key) SELECT id FROM done)
INSERT INTO artifacts
SELECT id, 'output', 0, 0, id, '{"content_type": "video/mp4", "bytes": 4, "sha256": ""}' FROM done"""
BASELINE_COPIES = """
INSERT INTO baseline_jobs (id, model, call, status, created_at)
SELECT md5(random()::text), (%(models)s::text[])[1 + n %% 3], request, %(status)s, clock_timestamp()
FROM jobs, generate_series(1, %(count)s) n WHERE id = %(like)s"""
LATEST_JOB = "SELECT id FROM jobs WHERE account_id = 1 AND status = %(status)s ORDER BY seq DESC LIMIT 1"


def add_copies(site, job_id, status, count):
    """Copy a job on both sides, spread over the accounts and the models."""
    values = {
        "like": job_id,
        "status": status,
        "ended": "now" if status == "succeeded" else None,
        "accounts": [row["id"] for row in site.sql("SELECT id FROM accounts")],
        "account_count": ACCOUNTS,
        "models": MODELS,
    }
    for done in range(0, count, ROWS_PER_TRANSACTION):
        with site.db.begin(long=True) as tx:
            for statement in (COPIES, BASELINE_COPIES):
                tx.run(statement, **values, count=min(ROWS_PER_TRANSACTION, count - done))


def measure(site, baseline):
    """The median milliseconds of each kind of request."""

    def timed(action):
        return median_ms(sample(lambda: seconds_of(action), SAMPLES))

    def get(http, path):
        return timed(lambda: http.get(path).raise_for_status())

    def latest_job(status):
        return site.sql(LATEST_JOB, status=status)[0]["id"]

    [baseline_job] = site.sql("SELECT id FROM baseline_jobs WHERE status = 'succeeded' LIMIT 1")
    return {
        "claim": timed(lambda: claim_next(site.db, "bench", lease_seconds=3600)),
        "status, finished": get(site.http, f"/v1/jobs/{latest_job('succeeded')}"),
        "status, last in the queue": get(site.http, f"/v1/jobs/{latest_job('queued')}"),
        "list 20 queued": get(site.http, "/v1/jobs"),
        "list 20 finished": get(site.http, "/v1/jobs?status=succeeded"),
        "/v1/queue": get(site.http, "/v1/queue"),
        "/metrics": get(site.http, "/metrics"),
        "submit": timed(lambda: site.client.submit("red")),
        "baseline status": get(baseline.http, f"/jobs/{baseline_job['id']}"),
        "baseline list 20": get(baseline.http, "/jobs"),
        "baseline queue": get(baseline.http, "/queue"),
    }


def main():
    options = read_options(__doc__, finished=1_000_000, queued=100_000)
    with side_by_side() as bench:
        site = bench.site
        bench.baseline.start_api()
        for number in range(1, ACCOUNTS):
            site.client.request("POST", "/v1/keys", json={"name": f"account {number}"})
        job_id = site.client.submit("a red circle moving left").id

        def grow_and_measure(tenths):
            add_copies(site, job_id, "succeeded", options.finished * tenths // 10)
            add_copies(site, job_id, "queued", options.queued * tenths // 10)
            times = measure(site, bench.baseline)
            say("filled and measured, with whatever statistics had been gathered")
            return times

        small = grow_and_measure(tenths=1)
        whole = grow_and_measure(tenths=9)
    print(f"{'median ms':28}{'a tenth':>9}{'whole':>9}{'ratio':>7}")
    for name in small:
        print(f"{name:28}{small[name]:9.1f}{whole[name]:9.1f}{whole[name] / small[name]:7.2f}")


if __name__ == "__main__":
    main()
