"""Thousands of short jobs through one worker, stacked: does it leak, and is its engine ever left without a job?

./run python -m bench.fleet.soak
"""

from bench.fleet import sleeper
from bench.fleet.stage import options, say, span, stage
from tests.support.harness import until


def vitals(process):
    return (
        f"{process.memory_info().rss / 2**20:.0f} MB, {process.num_fds()} descriptors, {process.num_threads()} threads"
    )


def main():
    args = options(__doc__, jobs=5000, call_seconds=0.1, steps=8)
    share, sleeping = args.jobs // 5, sleeper.environment(args.call_seconds)
    with stage() as (site, baseline, scratch):
        site.start("api", "keeper")
        site.add_model("sleeper", folder := str(sleeper.saved(scratch / "sleeper")))
        site.start("worker", preload="sleeper", **sleeping)
        for part in range(1, 6):
            batch = site.client.submit_batch([{"model": "sleeper", "num_inference_steps": args.steps}] * share)
            until(lambda: site.client.request("GET", "/v1/queue")["wanted_workers"] == 0, 3600, 0.5)
            (done, seconds), summary = span(site), site.client.request("GET", f"/v1/batches/{batch.id}/summary")
            if done != share:
                raise SystemExit(f"Not all succeeded: {summary['counts']}")
            [stacks] = site.sql("SELECT avg((metrics->'max_batch')::int)::float AS size FROM jobs")
            say(
                f"{part * share} jobs: supervisor {vitals(site.process('worker'))}; "
                f"engine {vitals(site.engine('worker'))}; "
                f"{done / seconds:.1f} jobs/s in stacks of {stacks['size']:.1f}; "
                f"the engine held a job {summary['gpu_seconds'] / seconds:.1%} of the time"
            )
            site.sql("DELETE FROM jobs RETURNING 1")
        site.kill("worker")
        baseline.start_api()
        baseline.start_workers("celery", BASELINE_PRELOAD=folder, **sleeper.environment(0))
        for part in range(1, 6):
            baseline.submit([{"model": folder, "num_inference_steps": 1}] * share)
            until(lambda part=part: baseline.finished()[0] == part * share, 3600, 0.5)
            say(f"baseline, with no sleep, {part * share} jobs: {vitals(site.process('celery'))}")


if __name__ == "__main__":
    main()
