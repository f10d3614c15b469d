"""One GPU, and a shuffled queue over three models that don't fit on it together; then an urgent image behind a video.

./run python -m bench.fleet.mixed          SDXL, Wan2.1-1.3B and Wan2.2-5B, with all but --room-gb of the card taken
./run python -m bench.fleet.mixed --toy    tiny models, to try the script out

Both sides have loaded and compiled every model once, and the files are in the page cache. The baseline takes its jobs
in the shuffled order, so the part of the queue that it finishes in --baseline-seconds is a fair sample.
"""

import random
import statistics
import time
from contextlib import ExitStack, contextmanager, suppress

import torch

from bench import models
from bench.command_line import read_options
from bench.fleet.side_by_side import side_by_side
from bench.timing import sample, say
from farm.client.client import succeeded

CALLS = {
    "sdxl": {"width": 1024, "height": 1024, "num_inference_steps": 20},
    "1.3b": {"width": 832, "height": 480, "num_frames": 17, "num_inference_steps": 10},
    "5b": {"width": 832, "height": 480, "num_frames": 33, "num_inference_steps": 10},
}
EVERY_CALL = {"prompt": "a red circle", "guidance_scale": 5.0}
TOY_CALL = {"width": 64, "height": 64, "num_inference_steps": 4}
HOUR = 3600


class MixedQueue:
    def __init__(self, bench, models_folder, *, toy):
        self._bench = bench
        self._site = bench.site
        self._models_folder = models_folder
        self._toy = toy

    def start(self):
        """Build the models while both sides start."""
        with ExitStack() as processes:
            builds = []
            for name in CALLS:
                process = processes.enter_context(models.fresh_process())
                builds.append(process.submit(models.save, name, self._models_folder / name, self._toy))
            self._bench.baseline.start_api()
            self._bench.baseline.start_workers("celery", BASELINE_COMPILE="" if self._toy else 1)
            self._site.start("worker", wait=False)
            for build in builds:
                build.result()
        say("built")

    def warm(self):
        """The sides take the models in opposite orders, so that they seldom load the same one at once."""
        site = self._site
        self._bench.baseline.submit([self._baseline_call(name, num_inference_steps=2) for name in reversed(CALLS)])
        for name in CALLS:
            site.add_model(name, self._models_folder / name, dtype="float32" if self._toy else models.dtype_of(name))
            request = self._farm_request(name, num_inference_steps=2)
            site.client.generate(**request)
            for job in site.client.generate_batch([request] * 3):  # stacked calls compile too
                succeeded(job)
            say(f"warmed {name}: {site.worker('worker')['models']}")
        self._bench.baseline_jobs.wait_for(len(CALLS), seconds=300)

    def run_farm(self, queue):
        self._bench.farm_jobs.clear()
        jobs = [succeeded(job) for job in self._site.client.generate_batch(map(self._farm_request, queue))]
        finished = self._bench.farm_jobs.finished()
        order = " ".join(job.model for job in sorted(jobs, key=lambda job: job.started_at))
        say(f"farm: {describe(finished)}, in the order {order}")
        return finished

    def run_baseline(self, queue, seconds):
        jobs = self._bench.baseline_jobs
        jobs.clear()
        self._bench.baseline.submit([self._baseline_call(name) for name in queue])
        with suppress(TimeoutError):
            jobs.wait_for(len(queue), seconds)
        finished = jobs.finished()
        say(f"baseline, given {seconds} s: {describe(finished)}")
        return finished

    def run_urgent_images(self):
        """Images arrive at random moments, first on an idle worker and then during a video's calls."""
        site = self._site
        image = self._farm_request("sdxl", num_inference_steps=4)
        length = {"num_inference_steps": 600} if self._toy else {"num_frames": 81, "num_inference_steps": 8}
        video = self._farm_request("1.3b", **length)

        def urgent_wait():
            time.sleep(random.uniform(0.2, 0.7))
            return site.until_denoising("worker", **image, priority=1)

        one_step = video | {"num_inference_steps": 1, "format": "latents"}
        site.client.generate(**one_step)  # compiles this size
        metrics = site.client.generate(**one_step).metrics
        call_seconds = metrics.stage_seconds["denoising"] / metrics.computed_calls
        site.client.generate(**image)
        when_idle = statistics.median(sample(urgent_wait, times=6))
        running = site.reaches(site.client.submit(**video), 0.01)
        when_busy = sample(urgent_wait, times=6)
        attempts = succeeded(site.client.wait(running)).attempts
        say(
            f"an urgent image begins {min(when_busy):.3f} to {max(when_busy):.3f} s after submission, "
            f"and {when_idle:.3f} s on an idle worker; "
            f"one of the video's calls takes {call_seconds:.3f} s; its attempts: {len(attempts)}"
        )

    def _call(self, name):
        return CALLS[name] | EVERY_CALL | (TOY_CALL if self._toy else {})

    def _farm_request(self, name, **changes):
        return self._call(name) | {"model": name} | changes

    def _baseline_call(self, name, **changes):
        return self._call(name) | {"model": str(self._models_folder / name)} | changes


def describe(finished):
    return f"{finished.count} jobs in {finished.seconds:.1f} s, {HOUR * finished.per_second:.0f} an hour"


@contextmanager
def gpu_filled_but_for(room_gb):
    if not torch.cuda.is_available():
        yield
        return
    free, _ = torch.cuda.mem_get_info()
    ballast = torch.empty(max(0, free - room_gb * 2**30), dtype=torch.uint8, device="cuda")
    yield
    del ballast
    torch.cuda.empty_cache()


def main():
    options = read_options(__doc__, toy=False, models_folder="", each=6, room_gb=36, baseline_seconds=45)
    names = list(CALLS) * options.each
    queue = random.Random(1).sample(names, len(names))
    with models.models_folder(options.models_folder) as folder, side_by_side() as bench:
        mixed = MixedQueue(bench, folder, toy=options.toy)
        mixed.start()
        mixed.warm()
        bench.command("worker", "sleep")
        with gpu_filled_but_for(options.room_gb):
            bench.command("worker", "wake")
            farm = mixed.run_farm(queue)
            mixed.run_urgent_images()
            bench.site.kill("worker")
        baseline = mixed.run_baseline(queue, options.baseline_seconds)
        say(f"the farm is {farm.per_second / baseline.per_second:.2f}x")


if __name__ == "__main__":
    main()
