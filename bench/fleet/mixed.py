"""One GPU, and a shuffled queue over three models that don't fit on it together; then an urgent image behind a video.

./run python -m bench.fleet.mixed          SDXL, Wan2.1-1.3B and Wan2.2-5B, with all but --room-gb of the card taken
./run python -m bench.fleet.mixed --toy    tiny models, to try the script out

Both sides have loaded and compiled every model once, and the files are in the page cache. The baseline takes its jobs
in the shuffled order, so the part of the queue that it finishes in --baseline-seconds is a fair sample.
"""

import random
import statistics
import time
from contextlib import ExitStack, suppress

import torch

from bench import models
from bench.fleet.stage import command, options, say, span, stage
from farm.client.client import succeeded
from tests.support.harness import until

CALLS = {
    "sdxl": {"width": 1024, "height": 1024, "num_inference_steps": 20},
    "1.3b": {"width": 832, "height": 480, "num_frames": 17, "num_inference_steps": 10},
    "5b": {"width": 832, "height": 480, "num_frames": 33, "num_inference_steps": 10},
}
TOY = {"width": 64, "height": 64, "num_inference_steps": 4}


def urgent(site, image, video):
    """Images arrive at random moments of a video's calls. On an idle worker, each has the same steps to its first."""

    def waits():
        for _ in range(6):
            time.sleep(random.uniform(0.2, 0.7))
            yield site.until_denoising("worker", **image, priority=1)

    for _ in range(2):
        alone = site.client.generate(**video | {"num_inference_steps": 1, "format": "latents"}).metrics
    site.client.generate(**image)
    idle = statistics.median(waits())
    running = site.reaches(site.client.submit(**video), 0.01)
    behind = list(waits())
    running = succeeded(site.client.wait(running))
    turn = alone.stage_seconds["denoising"] / alone.computed_calls
    say(
        f"an urgent image begins {min(behind):.3f} to {max(behind):.3f} s after submission, and {idle:.3f} s on an "
        f"idle worker; one of the video's turns takes {turn:.3f} s; its attempts: {len(running.attempts)}"
    )


def main():
    args = options(__doc__, toy=False, shelf="", each=6, room_gb=36, baseline_seconds=45)
    calls = {
        name: call | {"prompt": "a red circle", "guidance_scale": 5.0} | (TOY if args.toy else {})
        for name, call in CALLS.items()
    }
    queue = random.Random(1).sample(list(calls) * args.each, 3 * args.each)
    with models.shelf(args.shelf) as shelf, stage() as (site, baseline, _), ExitStack() as builders:
        folders = {name: str(shelf / name) for name in calls}
        building = [
            builders.enter_context(models.fresh_process()).submit(models.save, name, shelf / name, args.toy)
            for name in calls
        ]
        site.start("api", "keeper")
        baseline.start_api()
        baseline.start_workers("celery", BASELINE_COMPILE="" if args.toy else 1)
        site.start("worker", wait=False)
        for built in building:
            built.result()
        builders.close()
        say("built")

        def ours(name, **changes):
            return calls[name] | {"model": name} | changes

        def theirs(name, **changes):
            return calls[name] | {"model": folders[name]} | changes

        baseline.submit([theirs(name, num_inference_steps=2) for name in reversed(calls)])
        for name, folder in folders.items():
            site.add_model(name, folder, dtype="float32" if args.toy else models.dtype_of(name))
            site.client.generate(**ours(name, num_inference_steps=2))
            for job in site.client.generate_batch([ours(name, num_inference_steps=2)] * 3):  # stacked calls compile too
                succeeded(job)
            say(f"warmed {name}: {site.worker('worker')['models']}")
        until(lambda: baseline.finished()[0] == 3, 300)

        command(site, "worker", "sleep")
        spare = torch.cuda.mem_get_info()[0] - args.room_gb * 2**30 if torch.cuda.is_available() else 0
        ballast = torch.empty(max(0, spare), dtype=torch.uint8, device="cuda" if spare else "cpu")
        command(site, "worker", "wake")
        site.sql("DELETE FROM jobs RETURNING 1")
        for job in (jobs := site.client.generate_batch(map(ours, queue))):
            succeeded(job)
        done, seconds = span(site)
        order = " ".join(job.model for job in sorted(jobs, key=lambda job: job.started_at))
        say(
            f"farm: {done} jobs in {seconds:.1f} s, {(rate := 3600 * done / seconds):.0f} an hour, in the order {order}"
        )
        whole = {"num_inference_steps": 600} if args.toy else {"num_frames": 81, "num_inference_steps": 8}
        urgent(site, ours("sdxl", num_inference_steps=4), ours("1.3b", **whole))
        site.kill("worker")
        del ballast
        torch.cuda.empty_cache()

        baseline.clear()
        baseline.submit(list(map(theirs, queue)))
        started = time.monotonic()
        with suppress(TimeoutError):
            until(lambda: baseline.finished()[0] == len(queue), args.baseline_seconds, 0.5)
        done, seconds = baseline.finished()
        say(
            f"baseline: {done} jobs in {seconds:.1f} s, of {time.monotonic() - started:.0f} s given: "
            f"{3600 * done / seconds:.0f} an hour"
        )
        say(f"the farm is {rate / (3600 * done / seconds):.2f}x")


if __name__ == "__main__":
    main()
