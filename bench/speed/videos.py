"""The cases of Wan."""

import statistics
import time

import numpy as np

from bench import models
from bench.speed import baseline
from bench.speed.case import FP8_ALONE, Case
from bench.speed.comparison import used_mb, utilisation
from farm.client.client import succeeded


class SmallWan(Case):
    size, toy_size = {"width": 832, "height": 480, "num_frames": 81}, {"width": 96, "height": 64, "num_frames": 9}

    def measure(self):
        whole, few = self.job(50, "a blue square"), self.job(4, "a green triangle")
        tuned, tuned_few = (self.stock("render", [job]) for job in (whole, few))
        self.stock("untune")
        self.stock("render", [self.job(1)])
        plain, plain_few = (self.stock("render", [job]) for job in (whole, few))
        call, one_step = self.stock("denoise", self.job(4)), self.stock("denoise", self.job(1))
        self.end_stock()
        same = np.array_equal(self.farm_denoise(self.job(1), quality="exact")[1], one_step[1])
        self.say(f"`exact` gives plain's latents bit for bit: {same}")
        self.farm_beside("50 steps, lossless", whole, {}, plain=plain, tuned=tuned)
        self.farm_beside("4 steps, lossless", few, {}, plain=plain_few, tuned=tuned_few)
        self.calls_beside(4, call)
        self.farm_beside("50 steps, fast", whole, {"quality": "fast"}, plain=plain, tuned=tuned)


class LargeWan(Case):
    size, toy_size, steps = SmallWan.size, SmallWan.toy_size, 2

    def warm_stock(self):
        """Two copies of it and one in FP8 don't fit the card, so the baseline goes first."""
        self.stock("load", self.folder, self.dtype)
        self.stock("denoise", self.job(1) | {"guidance_scale": 1})
        self.plain = self.stock("denoise", self.job())
        self.end_stock()

    def warm_farm(self):
        self.farm(self.job(1), format="latents", guidance_scale=1, **FP8_ALONE)

    def qualities(self):
        return [FP8_ALONE]

    def measure(self):
        self.calls_beside(self.steps, self.plain)


class MiddleWan(Case):
    size, toy_size, steps = {"width": 1280, "height": 704, "num_frames": 121}, SmallWan.toy_size, 3

    def warm_stock_call(self):
        self.stock("denoise", self.job(1))

    def warm_farm(self):
        for more in self.qualities():
            self.farm(self.job(1), format="latents", **more)
        self.farm(self.job(1) | {"guidance_scale": 1, "num_frames": 9})

    def measure(self):
        tuned = self.stock("denoise", self.job())
        self.stock("untune")
        self.stock("denoise", self.job(1) | {"guidance_scale": 1})
        plain = self.stock("denoise", self.job())
        self.end_stock()
        self.calls_beside(self.steps, plain, tuned)
        self.long_video()
        self.sleep_and_wake(self.kill_and_restart())
        self.on_a_24_gb_card()

    def long_video(self):
        """The follower shows when the GPU was free for another job."""
        size = {name: side for name, side in self.job().items() if name != "num_frames"}
        with utilisation() as readings:
            requests = [size | {"seconds": 20, "num_inference_steps": 4}, self.job(1) | {"format": "latents"}]
            job, follower = self.client.submit_batch([each | {"model": "model"} for each in requests]).jobs
            self.finished(follower)
        job, stages = self.finished(job), ("preparing", "denoising", "decoding")
        working = sum(job.metrics.stage_seconds[stage] for stage in stages)
        self.say(
            f"20 s in {job.segments} windows: {(job.finished_at - job.started_at).total_seconds():.1f} s; "
            f"{1 - working / job.metrics.gpu_seconds:.2%} of its time on the GPU outside pipeline calls; "
            f"GPU {statistics.mean(readings):.1f}% busy; {job.metrics.stage_seconds}"
        )

    def kill_and_restart(self):
        """A more urgent job makes the new worker's first call. Returns the seconds from cold until it renders."""
        job = self.job(150 if self.toy else 7) | {"format": "latents"}
        whole, _ = self.farm(job)
        doomed = self.site.reaches(self.client.submit(model="model", **job), 0.6)
        self.site.kill(self.worker)
        started = time.time()
        self.start_worker()
        first, _ = self.farm(self.one_call(), priority=1)
        resumed = succeeded(self.client.wait(doomed))
        self.say(
            f"killed at step {doomed.progress.step}: {resumed.metrics.replayed_calls} calls replayed, "
            f"{resumed.metrics.computed_calls} computed; "
            f"the same file: {resumed.outputs[0].sha256 == whole.outputs[0].sha256}"
        )
        extra = _seconds(first) - _seconds(self.farm(self.one_call())[0])
        loaded = first.started_at.timestamp() - started
        self.say(f"restart: up and loaded in {loaded:.1f} s; its first call takes {extra:.1f} s more than later")
        self.say(f"    its first decode: {self.farm(self.job(1))[0].metrics.stage_seconds['decoding']} s")
        return loaded + extra

    def one_call(self):
        return self.job(1) | {"guidance_scale": 1, "format": "latents"}

    def sleep_and_wake(self, cold):
        (_, usual), worker, awake = self.farm(self.one_call()), self.record().id, used_mb()
        self.client.sleep(worker)
        asleep, started = used_mb(), time.perf_counter()
        self.client.wake(worker)
        self.farm(self.one_call())
        woken = time.perf_counter() - started - usual
        self.say(f"sleep: {awake} MB to {asleep} MB, {1 - asleep / awake:.1%} freed")
        self.say(f"until it renders: {woken:.2f} s from sleep, {cold:.1f} s from cold: {cold / woken:.1f}x")

    def on_a_24_gb_card(self):
        self.site.kill(self.worker)
        time.sleep(2)
        with models.fresh_process() as ballast:
            ballast.submit(baseline.leave_free, 24 * 2**30).result()
            self.start_worker()
            done, seconds = self.farm(self.job(2))
        outcomes = [attempt.outcome for attempt in done.attempts]
        self.say(f"with 24 GiB free: {outcomes} in {seconds:.0f} s; {done.metrics.model_dump(exclude_defaults=True)}")


def _seconds(job):
    return (job.finished_at - job.started_at).total_seconds()
