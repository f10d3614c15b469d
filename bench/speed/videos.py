"""The cases of Wan."""

import os
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench import models
from bench.speed import baseline, nvidia_smi
from bench.speed.baseline import Denoised, RenderSeconds
from bench.speed.case import FAST, FP8_ALONE, Case
from bench.speed.sparse import FORCED_DENSITY
from bench.timing import job_seconds
from farm.client.client import succeeded
from tests.support.harness import until

SIZE_480P = {"width": 832, "height": 480, "num_frames": 81}
TOY_SIZE = {"width": 96, "height": 64, "num_frames": 9}
STARTUP = Path(__file__).parent / "startup"
PIPELINE_STAGES = ("preparing", "denoising", "decoding")


class Wan(Case):
    size = SIZE_480P
    toy_size = TOY_SIZE

    def one_call(self, **more):
        """A request of one step, with no guidance."""
        return self.request(steps=1, guidance_scale=1, **more)

    def two_calls(self):
        """The least that warms the farm, which verifies its speed-ups at an early step and at a late one."""
        return self.request(steps=2, guidance_scale=1)


class BaselineTimes(NamedTuple):
    short: RenderSeconds
    long: RenderSeconds
    calls: Denoised


class SmallWan(Wan):
    long_steps = 50

    def measure(self):
        short = self.request(prompt="a green triangle")
        long = self.request(steps=self.long_steps, prompt="a blue square")
        tuned = self._time_baseline(short, long)
        self.baseline("untune")
        self.baseline("render", [self.one_call()])
        plain = self._time_baseline(short, long)
        plain_call = self.baseline("denoise", self.one_call())
        self.end_baseline()

        exact_call = self.farm_denoise(self.one_call(), quality="exact")
        is_equal = np.array_equal(exact_call.latents, plain_call.latents)
        self.say(f"`exact` gives plain's latents bit for bit: {is_equal}")
        lossless_calls = self.compare_calls(plain.calls, tuned.calls)["lossless"]
        farm_short = self.compare_job(f"{self.steps} steps, lossless", short, plain=plain.short, tuned=tuned.short)
        title = f"{self.long_steps} steps"
        if self.whole:
            self.compare_job(f"{title}, lossless", long, plain=plain.long, tuned=tuned.long)
        else:
            seconds = farm_short.seconds + self._further_seconds(lossless_calls)
            self.report(f"{title}, lossless, scaled up", seconds, plain=plain.long, tuned=tuned.long)
        fast = long | FAST | {"prompt": "a red square"}  # a prompt that the worker hasn't encoded yet
        self.compare_job(f"{title}, fast", fast, plain=plain.long, tuned=tuned.long)

        self._force_sparse_density()
        self.farm_denoise(self.two_calls(), **FP8_ALONE)
        forced = f"{title}, fast, at a FORCED {FORCED_DENSITY:.0%} of blocks"
        self.compare_job(forced, fast | {"prompt": "a white square"}, plain=plain.long, tuned=tuned.long)

    def worker_variables(self):
        path = os.pathsep.join([str(STARTUP), self.site.environment()["PYTHONPATH"]])
        return {"PYTHONPATH": path, "DENSITY_REQUEST": self._density_request}

    @property
    def _density_request(self):
        return self.site.folder.path / "force-density"

    def _force_sparse_density(self):
        """From the worker's next job on, overrule sparse attention's check."""
        self._density_request.touch()
        until(lambda: not self._density_request.exists(), seconds=30)

    def _time_baseline(self, short_request, long_request):
        short = self.baseline("render", [short_request])
        calls = self.baseline("denoise", self.request())
        if self.whole:
            return BaselineTimes(short, self.baseline("render", [long_request]), calls)
        return BaselineTimes(short, RenderSeconds(short.pipeline + self._further_seconds(calls), short.writing), calls)

    def _further_seconds(self, denoised):
        """What the long job's further steps would take, at the pace of a short one's."""
        return denoised.seconds / self.steps * (self.long_steps - self.steps)


class LargeWan(Wan):
    steps = 2
    qualities = {"FP8": FP8_ALONE}
    both_sides_fit = False

    def warm_baseline(self):
        """The baseline is timed here too, and has gone before the farm loads the model."""
        self.baseline("load", self.folder, self.dtype)
        self.baseline("denoise", self.one_call())
        self._plain_calls = self.baseline("denoise", self.request())
        self.end_baseline()

    def warm_farm(self):
        self.farm_denoise(self.two_calls(), **FP8_ALONE)

    def measure(self):
        self.compare_calls(self._plain_calls)


class MiddleWan(Wan):
    size = {"width": 1280, "height": 704, "num_frames": 121}
    steps = 3

    def compile_baseline(self):
        self.baseline("denoise", self.request(steps=1))

    def warm_farm(self):
        for quality in self.qualities.values():
            self.farm_denoise(self.two_calls(), **quality)
        if self.whole:
            self.farm_render(self.one_call(num_frames=9))  # compiles the VAE

    def measure(self):
        tuned = self.baseline("denoise", self.request())
        self.baseline("untune")
        self.baseline("denoise", self.one_call())
        plain = self.baseline("denoise", self.request())
        self.end_baseline()

        self.compare_calls(plain, tuned)
        if not self.whole:
            return
        self._long_video()
        cold_seconds = self._kill_and_restart()
        self._sleep_and_wake(cold_seconds)
        self._on_a_24_gb_card()

    def _long_video(self):
        """A second job is queued behind it, to show when the GPU was free again."""
        long = self.request(steps=4, model="model", seconds=20)
        del long["num_frames"]
        next_in_queue = self.request(steps=1, model="model", format="latents")
        with nvidia_smi.utilisation() as readings:
            job, next_job = self.client.submit_batch([long, next_in_queue]).jobs
            self.wait(next_job)
        job = self.wait(job)
        in_pipeline = sum(job.metrics.stage_seconds[stage] for stage in PIPELINE_STAGES)
        self.say(
            f"20 s in {job.segments} windows: {job_seconds(job):.1f} s; "
            f"{1 - in_pipeline / job.metrics.gpu_seconds:.2%} of its time on the GPU outside pipeline calls; "
            f"GPU {statistics.mean(readings or [0]):.1f}% busy; {job.metrics.stage_seconds}"
        )

    def _kill_and_restart(self):
        """Returns the seconds from a cold start until the worker renders. A more urgent job makes its first call."""
        request = self.request(steps=150 if self.toy else 7, format="latents")
        undisturbed = self.farm_render(request).job
        interrupted = self.site.reaches(self.client.submit(model="model", **request), 0.6)
        self.site.kill(self.worker)
        restarted_at = time.time()
        self.start_worker()
        first = self.farm_render(self.one_call(format="latents"), priority=1).job
        resumed = succeeded(self.client.wait(interrupted))
        self.say(
            f"killed at step {interrupted.progress.step}: {resumed.metrics.replayed_calls} calls replayed, "
            f"{resumed.metrics.computed_calls} computed; "
            f"the same file: {resumed.outputs[0].sha256 == undisturbed.outputs[0].sha256}"
        )
        later = self.farm_render(self.one_call(format="latents")).job
        warming = job_seconds(first) - job_seconds(later)
        loading = first.started_at.timestamp() - restarted_at
        self.say(f"restart: up and loaded in {loading:.1f} s; its first call takes {warming:.1f} s more than later")
        decoded = self.farm_render(self.request(steps=1)).job
        self.say(f"    its first decode: {decoded.metrics.stage_seconds['decoding']} s")
        return loading + warming

    def _sleep_and_wake(self, cold_seconds):
        request = self.one_call(format="latents")
        usual_seconds = self.farm_render(request).seconds
        worker_id = self.site.worker(self.worker)["id"]
        awake_mb = nvidia_smi.used_mb()
        self.client.sleep(worker_id)
        asleep_mb = nvidia_smi.used_mb()
        started = time.perf_counter()
        self.client.wake(worker_id)
        self.farm_render(request)
        waking_seconds = time.perf_counter() - started - usual_seconds
        self.say(f"sleep: {awake_mb} MB to {asleep_mb} MB, {1 - asleep_mb / awake_mb:.1%} freed")
        self.say(
            f"until it renders: {waking_seconds:.2f} s from sleep, {cold_seconds:.1f} s from cold: "
            f"{cold_seconds / waking_seconds:.1f}x"
        )

    def _on_a_24_gb_card(self):
        self.site.kill(self.worker)
        time.sleep(2)  # for the driver to free its memory
        with models.fresh_process() as ballast:
            ballast.submit(baseline.call, "leave_free", 24 * 2**30).result()
            self.start_worker()
            timed = self.farm_render(self.request(steps=2))
        outcomes = [attempt.outcome for attempt in timed.job.attempts]
        metrics = timed.job.metrics.model_dump(exclude_defaults=True)
        self.say(f"with 24 GiB free: {outcomes} in {timed.seconds:.0f} s; {metrics}")
