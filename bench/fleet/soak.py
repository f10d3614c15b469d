"""Thousands of short jobs through one worker, stacked: does it leak, and is its engine ever left without a job?

./run python -m bench.fleet.soak
"""

from bench.command_line import read_options
from bench.fleet import sleeper
from bench.fleet.side_by_side import side_by_side
from bench.timing import say
from tests.support.harness import until

ROUNDS = 5
ROUND_TIMEOUT_SECONDS = 3600
MEAN_BATCH_SIZE = "SELECT avg((metrics->'max_batch')::int)::float AS size FROM jobs"


def resources(process):
    megabytes = process.memory_info().rss / 2**20
    return f"{megabytes:.0f} MB, {process.num_fds()} descriptors, {process.num_threads()} threads"


def soak_farm(bench, jobs_per_round, options):
    site = bench.site
    site.start("worker", preload="sleeper", **sleeper.environment(options.call_seconds))
    request = {"model": "sleeper", "num_inference_steps": options.steps}
    for number in range(1, ROUNDS + 1):
        batch = site.client.submit_batch([request] * jobs_per_round)
        until(lambda: site.client.request("GET", "/v1/queue")["wanted_workers"] == 0, ROUND_TIMEOUT_SECONDS, 0.5)
        finished = bench.farm_jobs.finished()
        summary = site.client.request("GET", f"/v1/batches/{batch.id}/summary")
        if finished.count != jobs_per_round:
            raise SystemExit(f"Not all succeeded: {summary['counts']}")
        [stacks] = site.sql(MEAN_BATCH_SIZE)
        say(
            f"{number * jobs_per_round} jobs: supervisor {resources(site.process('worker'))}; "
            f"engine {resources(site.engine('worker'))}; "
            f"{finished.per_second:.1f} jobs/s in stacks of {stacks['size']:.1f}; "
            f"the engine held a job {summary['gpu_seconds'] / finished.seconds:.1%} of the time"
        )
        bench.farm_jobs.clear()
    site.kill("worker")


def soak_baseline(bench, jobs_per_round, folder):
    bench.baseline.start_api()
    bench.baseline.start_workers("celery", BASELINE_PRELOAD=folder, **sleeper.environment(call_seconds=0))
    for number in range(1, ROUNDS + 1):
        bench.baseline.submit([{"model": folder, "num_inference_steps": 1}] * jobs_per_round)
        finished = bench.baseline_jobs.wait_for(number * jobs_per_round, ROUND_TIMEOUT_SECONDS)
        say(f"baseline, with no sleep, {finished.count} jobs: {resources(bench.site.process('celery'))}")


def main():
    options = read_options(__doc__, jobs=5000, call_seconds=0.1, steps=8)
    jobs_per_round = options.jobs // ROUNDS
    with side_by_side() as bench:
        folder = sleeper.add_to(bench.site, bench.scratch)
        soak_farm(bench, jobs_per_round, options)
        soak_baseline(bench, jobs_per_round, folder)


if __name__ == "__main__":
    main()
