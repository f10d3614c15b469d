"""Times each dashboard page, and the list of videos, for a small account and for large ones.

./run python -m bench.dashboard
"""

import statistics
import tempfile
import time
from pathlib import Path

from bench.rig import Servers, Site
from tests.support.visitor import signed_in

PATHS = [
    "/",
    "/activity",
    "/queue",
    "/gallery",
    "/gallery?after={job}",
    "/gallery?status=failed",
    "/gallery?status=&model=sdxl",
    "/jobs/{job}",
    "/v1/videos",
]
FINISH = """
WITH ended AS (UPDATE jobs SET status = 'succeeded', started_at = now(), finished_at = now()
               WHERE batch_id = %(batch)s RETURNING id),
     files AS (SELECT id, role, id || role AS key FROM ended, unnest('{output,poster}'::text[]) role),
     kept AS (INSERT INTO objects (key) SELECT key FROM files)
INSERT INTO artifacts (job_id, role, part, position, key, facts)
SELECT id, role, 0, 0, key, '{"content_type": "video/mp4", "bytes": 1, "sha256": "", "seconds": 2}' FROM files"""


def add(site, count, finished):
    for _ in range(0, count, 5000):
        jobs = [{"prompt": "a red circle moving left"}] * min(count, 5000)
        batch = site.http.post("/v1/batches", json={"jobs": jobs}).raise_for_status().json()["id"]
        if finished:
            with site.db.begin() as tx:
                tx.run(FINISH, batch=batch)
    with site.db.connect() as connection:  # as autovacuum soon would
        connection.autocommit = True
        connection.execute("VACUUM ANALYZE")


def measure(site, visitor):
    """Median milliseconds of 21 reads."""
    job = site.sql("SELECT id FROM jobs ORDER BY seq OFFSET 50 LIMIT 1")[0]["id"]
    for path in PATHS:
        spent = []
        for _ in range(21):
            started = time.perf_counter()
            (site.http if path.startswith("/v1") else visitor).get(path.format(job=job)).raise_for_status()
            spent.append(time.perf_counter() - started)
        yield f"{statistics.median(spent) * 1000:.0f}"


def main():
    with tempfile.TemporaryDirectory() as scratch, Servers(Path(scratch)) as servers, Site(servers) as site:
        site.start("api")
        columns = {"ms": PATHS}
        with signed_in(site) as visitor:
            for title, count, finished in [
                ("100 finished", 100, True),
                ("100,000 finished", 100_000, True),
                ("and 100,000 queued", 100_000, False),
            ]:
                add(site, count, finished)
                columns[title] = list(measure(site, visitor))
    for row in [columns, *zip(*columns.values(), strict=True)]:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
