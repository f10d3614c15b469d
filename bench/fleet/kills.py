"""A worker that is killed, on average, twice in the length of a job. How much work is finished?

./run python -m bench.fleet.kills

The model is `demo` at `exact`, so both sides run plain diffusers' kernels, and the farm has its default settings.
A warm spare takes over at each kill, and the baseline's task is redelivered at once. The lifetimes are evenly spaced
quantiles of the exponential distribution, shuffled, and the same for both sides: so few random draws would mislead.
"""

import math
import random
import time

from bench.command_line import read_options
from bench.fleet.side_by_side import Finished, side_by_side
from bench.timing import job_seconds, say
from farm.models.presets import DEMO_FOLDER

CALL = {"prompt": "a red circle", "guidance_scale": 3.0, "width": 384, "height": 384, "num_frames": 17}
ON_FARM = {"model": "model", "quality": "exact"}
ON_BASELINE = {"model": str(DEMO_FOLDER)}
JOURNALLED_CALLS = "SELECT coalesce(sum(checkpoint), 0)::float AS calls FROM jobs WHERE finished_at IS NULL"


def draw_lifetimes(count, mean_seconds):
    quantiles = [-math.log((number + 0.5) / count) * mean_seconds for number in range(count)]
    return random.Random(1).sample(quantiles, count)


def steps_that_take(seconds, client):
    def seconds_for(steps):
        return client.generate(**CALL, **ON_FARM, num_inference_steps=steps).metrics.gpu_seconds

    seconds_for(2)  # warms the worker
    two_steps = seconds_for(2)
    each_step = (seconds_for(10) - two_steps) / 8
    return 2 + max(0, round((seconds - two_steps) / each_step))


def start_farm_workers(bench, names):
    """All have the model loaded. Only the first takes jobs."""
    bench.site.add_model("model", DEMO_FOLDER, sizes=[], size_multiple=32)
    bench.site.start(*names, preload="model", compile="off")
    for name in names:
        bench.command(name, "preload", model="model")
    for name in names[1:]:
        bench.command(name, "drain")


def run_farm(bench, names, call, lifetimes):
    site = bench.site
    bench.command(names[0], "drain")
    bench.farm_jobs.clear()
    site.client.submit_batch([call | ON_FARM] * len(names))
    started = time.monotonic()
    for name, lifetime in zip(names, lifetimes, strict=True):
        site.http.post(f"/v1/workers/{site.worker(name)['id']}/wake")
        time.sleep(lifetime)
        site.kill(name)
    return Finished(bench.farm_jobs.finished().count, time.monotonic() - started)


def run_baseline(bench, call, lifetimes):
    baseline = bench.baseline
    names = [f"celery-{number}" for number in range(len(lifetimes))]
    baseline.start_api()
    baseline.start_workers(*names, queue="spare", BASELINE_PRELOAD=DEMO_FOLDER)
    baseline.wait_for(*names)
    baseline.submit([call | ON_BASELINE] * len(names))
    started = time.monotonic()
    for name, lifetime in zip(names, lifetimes, strict=True):
        baseline.wake(name)
        time.sleep(lifetime)
        bench.site.kill(name)
        baseline.redeliver()
    return Finished(bench.baseline_jobs.finished().count, time.monotonic() - started)


def main():
    options = read_options(__doc__, kills=13, job_seconds=45.0)
    workers = [f"worker-{number}" for number in range(options.kills)]
    with side_by_side(max_batch=1) as bench:
        start_farm_workers(bench, workers)
        steps = steps_that_take(options.job_seconds, bench.site.client)
        call = CALL | {"num_inference_steps": steps}
        undisturbed = bench.site.client.generate(**call, **ON_FARM)
        length = job_seconds(undisturbed)
        lifetimes = draw_lifetimes(options.kills, mean_seconds=length / 2)
        say(
            f"an undisturbed job of {steps} steps takes {length:.1f} s; there is time for {sum(lifetimes) / length:.1f}"
        )

        farm = run_farm(bench, workers, call, lifetimes)
        [journalled] = bench.site.sql(JOURNALLED_CALLS)
        unfinished = journalled["calls"] / undisturbed.metrics.computed_calls
        say(f"farm: {farm.count} jobs in {farm.seconds:.1f} s, and {unfinished:.1f} more stored in journals")

        baseline = run_baseline(bench, call, lifetimes)
        would_fit = sum(lifetime // length for lifetime in lifetimes)
        say(f"baseline: {baseline.count} jobs in {baseline.seconds:.1f} s; {would_fit:.0f} would fit whole")
        best_baseline_rate = max(baseline.count, would_fit, 1) / baseline.seconds
        say(f"the farm finished {farm.per_second / best_baseline_rate:.2f}x the greater of those")


if __name__ == "__main__":
    main()
