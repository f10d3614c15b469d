"""Real worker processes on a sleeping pipeline: the time to start a job, and throughput as workers are added.

./run python -m bench.fleet.throughput
"""

import json
import statistics
import time
from datetime import datetime

from bench.fleet import sleeper
from bench.fleet.stage import command, options, say, span, stage
from tests.support.harness import until

STEPS = 4


def start_latency(site, baseline, folder):
    """From before the HTTP request until the engine is told to start; for the baseline, until its task has begun."""
    sent = {}
    for _ in range(15):
        before = time.time()
        job = site.http.post(
            "/v1/jobs", json={"model": "sleeper", "num_inference_steps": 1}, headers={"Prefer": "wait=60"}
        )
        sent[job.json()["id"]] = before
        time.sleep(0.15)
    lines = [json.loads(line) for line in site.log("worker-0").splitlines() if "attempt_started" in line]
    ours = [datetime.fromisoformat(line["timestamp"]).timestamp() - sent[line["job"]] for line in lines]
    theirs = []
    for count in range(1, 16):
        before = time.time()
        baseline.submit([{"model": folder, "num_inference_steps": 1}])
        time.sleep(0.3)
        until(lambda count=count: baseline.finished()[0] == count)
        theirs.append(site.sql("SELECT max(started_at) AS at FROM baseline_jobs")[0]["at"].timestamp() - before)
    say(
        f"submission to start: {1000 * statistics.median(ours):.1f} ms; "
        f"baseline {1000 * statistics.median(theirs):.1f} ms"
    )


def main():
    args = options(__doc__, workers="1,4,16", job_seconds=2.0, rounds=10)
    counts, sleeping = list(map(int, args.workers.split(","))), sleeper.environment(args.job_seconds / STEPS)
    with stage(max_batch=1) as (site, baseline, scratch):
        folder = str(sleeper.saved(scratch / "sleeper"))
        site.start("api", "keeper")
        baseline.start_api()
        site.add_model("sleeper", folder)
        rates, running = {}, 0
        for count in counts:
            for index in range(running, count):
                baseline.start_workers(f"celery-{index}", BASELINE_PRELOAD=folder, **sleeping)
                site.start(f"worker-{index}", preload="sleeper", **sleeping)
                command(site, f"worker-{index}", "preload", model="sleeper")
                baseline.wait_for(f"celery-{index}")
            if not running and count == 1:
                start_latency(site, baseline, folder)
            running, jobs = count, count * args.rounds
            site.sql("DELETE FROM jobs RETURNING 1")
            baseline.clear()
            site.client.submit_batch([{"model": "sleeper", "num_inference_steps": STEPS}] * jobs)
            until(lambda jobs=jobs: span(site)[0] == jobs, 600, 0.5)
            baseline.submit([{"model": folder, "num_inference_steps": STEPS}] * jobs)
            until(lambda jobs=jobs: baseline.finished()[0] == jobs, 600, 0.5)
            for side, seconds in {"farm": span(site)[1], "baseline": baseline.finished()[1]}.items():
                each = rates.setdefault(side, jobs / seconds / count)
                say(
                    f"{side}, {count} workers: {jobs / seconds:.2f} jobs/s, "
                    f"{jobs / seconds / count / each:.1%} of linear; "
                    f"the GPUs were busy {args.rounds * args.job_seconds / seconds:.1%} of the time"
                )


if __name__ == "__main__":
    main()
