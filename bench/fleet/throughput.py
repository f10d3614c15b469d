"""Real worker processes on a sleeping pipeline: the time to start a job, and throughput as workers are added.

./run python -m bench.fleet.throughput
"""

import time
from datetime import datetime

from bench.command_line import read_options
from bench.fleet import sleeper
from bench.fleet.side_by_side import side_by_side
from bench.timing import median_ms, sample, say

STEPS = 4
LATENCY_SAMPLES = 15


def farm_start_seconds(site):
    """From before the HTTP request until the engine is told to start."""
    time.sleep(0.15)  # for the worker to be idle again
    submitted_at = time.time()
    request = {"model": "sleeper", "num_inference_steps": 1}
    job_id = site.http.post("/v1/jobs", json=request, headers={"Prefer": "wait=60"}).json()["id"]
    [event] = [event for event in site.logged("worker-0", "attempt_started") if event["job"] == job_id]
    return datetime.fromisoformat(event["timestamp"]).timestamp() - submitted_at


def baseline_start_seconds(bench, folder):
    """From before the HTTP request until the task has begun."""
    bench.baseline_jobs.clear()
    submitted_at = time.time()
    bench.baseline.submit([{"model": folder, "num_inference_steps": 1}])
    time.sleep(0.3)  # polling would slow the start
    bench.baseline_jobs.wait_for(1, every=0.05)
    [job] = bench.site.sql("SELECT started_at FROM baseline_jobs")
    return job["started_at"].timestamp() - submitted_at


def compare_start_latency(bench, folder):
    farm = sample(lambda: farm_start_seconds(bench.site), LATENCY_SAMPLES)
    baseline = sample(lambda: baseline_start_seconds(bench, folder), LATENCY_SAMPLES)
    say(f"submission to start: {median_ms(farm):.1f} ms; baseline {median_ms(baseline):.1f} ms")


def add_worker_to_each_side(bench, number, folder, job_seconds):
    environment = sleeper.environment(call_seconds=job_seconds / STEPS)
    bench.baseline.start_workers(f"celery-{number}", BASELINE_PRELOAD=folder, **environment)
    bench.site.start(f"worker-{number}", preload="sleeper", **environment)
    bench.command(f"worker-{number}", "preload", model="sleeper")
    bench.baseline.wait_for(f"celery-{number}")


def run_each_side(bench, folder, job_count):
    bench.farm_jobs.clear()
    bench.baseline_jobs.clear()
    bench.site.client.submit_batch([{"model": "sleeper", "num_inference_steps": STEPS}] * job_count)
    farm = bench.farm_jobs.wait_for(job_count)
    bench.baseline.submit([{"model": folder, "num_inference_steps": STEPS}] * job_count)
    baseline = bench.baseline_jobs.wait_for(job_count)
    return {"farm": farm, "baseline": baseline}


def main():
    options = read_options(__doc__, workers="1,4,16", job_seconds=2.0, rounds=10)
    with side_by_side(max_batch=1) as bench:
        bench.baseline.start_api()
        folder = sleeper.add_to(bench.site, bench.scratch)
        first_rates = {}
        running = 0
        for workers in map(int, options.workers.split(",")):
            for number in range(running, workers):
                add_worker_to_each_side(bench, number, folder, options.job_seconds)
            running = workers
            if workers == 1:
                compare_start_latency(bench, folder)
            for side, finished in run_each_side(bench, folder, workers * options.rounds).items():
                rate_per_worker = finished.per_second / workers
                first_rate = first_rates.setdefault(side, rate_per_worker)
                say(
                    f"{side}, {workers} workers: {finished.per_second:.2f} jobs/s, "
                    f"{rate_per_worker / first_rate:.1%} of linear; "
                    f"the GPUs were busy {rate_per_worker * options.job_seconds:.1%} of the time"
                )


if __name__ == "__main__":
    main()
