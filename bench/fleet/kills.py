"""A worker that is killed, on average, twice in the length of a job. How much work is finished?

./run python -m bench.fleet.kills

The model is `demo` at `exact`, so both sides run plain diffusers' kernels, and the farm has its default settings.
A warm spare takes over at each kill, and the baseline's task is redelivered at once. The lifetimes are evenly spaced
quantiles of the exponential distribution, shuffled, and the same for both sides: so few random draws would mislead.
"""

import math
import random
import time

from bench.fleet.stage import command, options, say, span, stage
from farm.models.presets import DEMO_FOLDER

CALL = {"prompt": "a red circle", "guidance_scale": 3.0, "width": 384, "height": 384, "num_frames": 17}


def lifetimes(count, job_seconds):
    return random.Random(1).sample([-math.log((n + 0.5) / count) * job_seconds / 2 for n in range(count)], count)


def live_and_die(site, names, lives, enlist, after_kill):
    """Returns the seconds that it all took."""
    started = time.monotonic()
    for name, seconds in zip(names, lives, strict=True):
        enlist(name)
        time.sleep(seconds)
        site.kill(name)
        after_kill()
    return time.monotonic() - started


def main():
    args = options(__doc__, kills=13, job_seconds=45.0)
    ours, theirs = ([f"{kind}-{n}" for n in range(args.kills)] for kind in ("worker", "celery"))
    with stage(max_batch=1) as (site, baseline, _):
        site.start("api", "keeper")
        baseline.start_api()
        site.add_model("model", folder := str(DEMO_FOLDER), sizes=[], size_multiple=32)
        site.start(*ours, preload="model", compile="off")
        request = CALL | {"model": "model", "quality": "exact"}
        for name in ours:
            command(site, name, "preload", model="model")
        for name in ours[1:]:
            command(site, name, "drain")
        _, short, long = (
            site.client.generate(**request, num_inference_steps=n).metrics.gpu_seconds for n in (2, 2, 10)
        )
        steps = {"num_inference_steps": 2 + round((args.job_seconds - short) * 8 / (long - short))}
        job = site.client.generate(**request, **steps)
        length = (job.finished_at - job.started_at).total_seconds()
        lives = lifetimes(args.kills, length)
        say(
            f"an undisturbed job of {steps['num_inference_steps']} steps takes {length:.1f} s; "
            f"there is time for {sum(lives) / length:.1f}"
        )

        command(site, ours[0], "drain")
        site.sql("DELETE FROM jobs RETURNING 1")
        site.client.submit_batch([request | steps] * args.kills)
        seconds = live_and_die(
            site, ours, lives, lambda name: site.http.post(f"/v1/workers/{site.worker(name)['id']}/wake"), lambda: None
        )
        done = span(site)[0]
        [kept] = site.sql("SELECT coalesce(sum(checkpoint), 0)::float AS calls FROM jobs WHERE finished_at IS NULL")
        say(
            f"farm: {done} jobs in {seconds:.1f} s, "
            f"and {kept['calls'] / job.metrics.computed_calls:.1f} more stored in journals"
        )

        baseline.start_workers(*theirs, queue="spare", BASELINE_PRELOAD=folder)
        baseline.wait_for(*theirs)
        baseline.submit([CALL | steps | {"model": folder}] * args.kills)
        their_seconds = live_and_die(site, theirs, lives, baseline.enlist, baseline.redeliver)
        their_done, expected = baseline.finished()[0], sum(life // length for life in lives)
        say(f"baseline: {their_done} jobs in {their_seconds:.1f} s; {expected:.0f} would fit whole in these lifetimes")
        say(
            f"the farm finished {done / seconds / (max(their_done, expected, 1) / their_seconds):.2f}x the greater of "
            "those"
        )


if __name__ == "__main__":
    main()
