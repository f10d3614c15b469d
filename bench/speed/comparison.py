"""One model, loaded by a baseline's process and by a farm's worker, and the ways to time each."""

import statistics
import time
from dataclasses import dataclass

import httpx2
from safetensors.torch import load

from bench import models, timing
from bench.speed import baseline, nvidia_smi
from bench.speed.baseline import Denoised
from farm.client.client import succeeded
from tests.support.harness import Site

TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class TimedJob:
    job: object
    seconds: float
    """From submitting it until the client knows that its file is stored."""


@dataclass(frozen=True)
class TimedQueue:
    jobs: list
    seconds: float
    """From the first submission to the last file."""
    busy_percent: float


def latents_of(job):
    return load(httpx2.get(job.outputs[0].url).content)["latents"].float().numpy()


class Comparison:
    def __init__(self, servers, models_folder, name, *, toy, whole):
        self.name = name
        self.toy = toy
        self.whole = whole
        self.dtype = models.dtype_of(name)
        self.folder = models_folder / name
        self.site = Site(servers)
        self.client = self.site.client
        self.worker = None
        self._baseline_process = models.fresh_process()

    def say(self, text):
        timing.say(f"{self.name}: {text}")

    def build(self):
        """Save the model while the farm starts, and add it."""
        self.site.start("api", "keeper", wait=False)
        self.start_worker(preload="nothing")  # the model isn't there yet
        self._baseline_process.submit(models.save, self.name, self.folder, self.toy).result()
        self.site.wait_for("api")
        options = {"dtype": self.dtype} if nvidia_smi.HAS_GPU else {}
        self.site.add_model("model", self.folder, **options)
        self.say("built")

    def baseline(self, method, *arguments, **keywords):
        """Call a method of `Baseline` in its process."""
        return self._baseline_process.submit(baseline.call, method, *arguments, **keywords).result(TIMEOUT_SECONDS)

    def end_baseline(self):
        self._baseline_process.shutdown(cancel_futures=True)

    def start_worker(self, preload="model"):
        self.worker = f"worker-{len(self.site.programs)}"
        compiling = "on" if nvidia_smi.HAS_GPU else "auto"  # `auto` would leave the first jobs uncompiled
        self.site.start(self.worker, wait=False, preload=preload, compile=compiling, **self.worker_variables())

    def worker_variables(self):
        return {}

    def close(self):
        if self.worker:
            for event in self.site.logged(self.worker, "fallback"):
                self.say(f"the worker fell back: {event['note']}")
        self.end_baseline()
        self.site.__exit__()

    def wait(self, job):
        """The finished job. One that needed a second attempt would spoil the figures, so it is an error."""
        done = succeeded(self.client.wait(job, TIMEOUT_SECONDS))
        if len(done.attempts) > 1:
            raise RuntimeError(f"A job was retried, with {nvidia_smi.used_mb()} MB of the GPU in use: {done.attempts}")
        return done

    def farm_render(self, request, **more):
        started = time.perf_counter()
        job = self.wait(self.client.submit(model="model", **request | more))
        return TimedJob(job, time.perf_counter() - started)

    def farm_denoise(self, request, **more):
        """The counterpart of `Baseline.denoise`, by the engine's own clock."""
        job = self.farm_render(request, format="latents", **more).job
        seconds = sum(job.metrics.stage_seconds.get(stage, 0) for stage in ("denoising", "decoding"))
        return Denoised(seconds, latents_of(job))

    def farm_queue(self, requests, gaps=None):
        """Submit the jobs, with these seconds between them, and wait for all."""
        submitted = []
        with nvidia_smi.utilisation() as readings:
            for number, request in enumerate(requests):
                submitted.append(self.client.submit(model="model", **request))
                if gaps:
                    time.sleep(gaps[number])
            jobs = [self.wait(job) for job in submitted]
        seconds = (max(job.finished_at for job in jobs) - jobs[0].created_at).total_seconds()
        return TimedQueue(jobs, seconds, busy_percent=statistics.mean(readings or [0]))

    def ms_until_first_call(self, request):
        """From submission, on an idle worker. The prompt repeats, so no text is encoded."""

        def measure():
            time.sleep(0.1)
            return self.site.until_denoising(self.worker, model="model", **request)

        measure()
        return timing.median_ms(timing.sample(measure, times=11))
