"""Reads and claims with a long history and a long queue, and at a tenth of that size.

./run python -m bench.fleet.large
"""

from bench.fleet.stage import median_ms, options, say, stage
from farm.server.queue import claim, lanes
from farm_worker.supervisor.dispatch import turn

ACCOUNTS, MODELS, PART = 10, ["demo", "sdxl", "wan2.2-5b"], 50_000

COPIES = """
WITH made AS (
    INSERT INTO jobs (id, account_id, model, shape, work, request, priority, status, started_at, finished_at, attempt)
    SELECT 'job_' || left(md5(random()::text), 24), (%(accounts)s::bigint[])[1 + n %% %(few)s],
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


def grow(site, like, status, count):
    accounts = [row["id"] for row in site.sql("SELECT id FROM accounts")]
    values = {"like": like, "status": status, "accounts": accounts, "few": ACCOUNTS, "models": MODELS}
    for start in range(0, count, PART):
        with site.db.begin() as tx:
            for statement in (COPIES, BASELINE_COPIES):
                tx.run(
                    statement, **values, count=min(PART, count - start), ended="now" if status == "succeeded" else None
                )


def claim_one(site):
    with site.db.begin() as tx:
        assert claim.take(tx, claim.Claimant("bench", 0, 3600), min(lanes.open_to(tx, 0), key=turn))


def measure(site, baseline):
    def any_job(status):
        statement = "SELECT id FROM jobs WHERE account_id = 1 AND status = %(status)s ORDER BY seq DESC LIMIT 1"
        return site.sql(statement, status=status)[0]["id"]

    def get(http, path):
        return median_ms(lambda: http.get(path).raise_for_status())

    theirs = site.sql("SELECT id FROM baseline_jobs WHERE status = 'succeeded' LIMIT 1")[0]["id"]
    return {
        "claim": median_ms(lambda: claim_one(site)),
        "status, finished": get(site.http, f"/v1/jobs/{any_job('succeeded')}"),
        "status, last in the queue": get(site.http, f"/v1/jobs/{any_job('queued')}"),
        "list 20 queued": get(site.http, "/v1/jobs"),
        "list 20 finished": get(site.http, "/v1/jobs?status=succeeded"),
        "/v1/queue": get(site.http, "/v1/queue"),
        "/metrics": get(site.http, "/metrics"),
        "submit": median_ms(lambda: site.client.submit("red")),
        "baseline status": get(baseline.http, f"/jobs/{theirs}"),
        "baseline list 20": get(baseline.http, "/jobs"),
        "baseline queue": get(baseline.http, "/queue"),
    }


def main():
    args = options(__doc__, finished=1_000_000, queued=100_000)
    with stage() as (site, baseline, _):
        site.start("api", "keeper")
        baseline.start_api()
        for number in range(1, ACCOUNTS):
            site.client.request("POST", "/v1/keys", json={"name": f"account {number}"})
        like, times = site.client.submit("a red circle moving left").id, []
        for tenths in (1, 9):
            grow(site, like, "succeeded", args.finished * tenths // 10)
            grow(site, like, "queued", args.queued * tenths // 10)
            times.append(measure(site, baseline))
            say("filled and measured, with whatever statistics autovacuum had gathered")
        print(f"{'median ms':28}{'a tenth':>9}{'whole':>9}{'ratio':>7}")
        for name, small in times[0].items():
            print(f"{name:28}{small:9.1f}{times[1][name]:9.1f}{times[1][name] / small:7.2f}")


if __name__ == "__main__":
    main()
