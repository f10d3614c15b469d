"""One model, loaded by a baseline's process and by a farm's worker, and the ways to time each."""

import shutil
import statistics
import subprocess
import time
from contextlib import contextmanager

import httpx2
import numpy as np
from safetensors.torch import load

from bench import models
from bench.speed import baseline
from farm.client.client import succeeded
from tests.support.harness import Site

STARTED = time.monotonic()
PATIENCE = 240
ON_GPU = bool(shutil.which("nvidia-smi"))


def smi(what, *more):
    query = ["nvidia-smi", "--id=0", f"--query-gpu={what}", "--format=csv,noheader,nounits", *more]
    return query if ON_GPU else ["echo", "1"]


def used_mb():
    return int(subprocess.check_output(smi("memory.used")))


@contextmanager
def utilisation():
    """Fills a list with the driver's own readings, ten a second."""
    readings = []
    with subprocess.Popen(smi("utilization.gpu", "-lms", "100"), stdout=subprocess.PIPE) as sampler:
        try:
            yield readings
        finally:
            sampler.terminate()
        readings += map(float, sampler.stdout.read().split())


def latents_of(job):
    return load(httpx2.get(job.outputs[0].url).content)["latents"].float().numpy()


def distance(found, wanted):
    return f"{np.linalg.norm(found - wanted) / np.linalg.norm(wanted):.2%}"


class Bout:
    def __init__(self, servers, shelf, name, toy):
        self.name, self.toy, self.dtype = name, toy, models.dtype_of(name)
        self.site = Site(servers)
        self.folder = shelf / name
        self.client, self.worker = self.site.client, "worker-0"
        self._process = models.fresh_process()

    def say(self, text):
        print(f"[{time.monotonic() - STARTED:4.0f} s] {self.name}: {text}", flush=True)

    def build(self):
        self.site.start("api", "keeper", wait=False)
        self.start_worker(preload="nothing")  # the model isn't there yet
        self._process.submit(models.save, self.name, self.folder, self.toy).result()
        self.site.wait_for("api")
        self.site.add_model("model", self.folder, **({"dtype": self.dtype} if ON_GPU else {}))
        self.say("built")

    def stock(self, action, *arguments):
        return self._process.submit(getattr(baseline, action), *arguments).result(PATIENCE)

    def end_stock(self):
        self._process.shutdown(cancel_futures=True)

    def start_worker(self, preload="model"):
        self.worker = f"worker-{len(self.site.programs)}"
        self.site.start(self.worker, wait=False, preload=preload)

    def record(self):
        return next(worker for worker in self.client.workers() if worker.id == self.site.worker(self.worker)["id"])

    def close(self):
        if self.worker in self.site.programs:
            for event in self.site.logged(self.worker, "fallback"):
                self.say(f"the worker fell back: {event['note']}")
        self.end_stock()
        self.site.__exit__()

    def finished(self, job):
        """A job that needed a second attempt would spoil the figures, and means that something is wrong."""
        done = succeeded(self.client.wait(job, PATIENCE))
        if len(done.attempts) > 1:
            raise RuntimeError(f"{used_mb()} MB of the GPU are in use, and a job went like this: {done.attempts}")
        return done

    def farm(self, job, **more):
        """The job, and the seconds from submitting it until the client knows that its file is stored."""
        started = time.perf_counter()
        done = self.finished(self.client.submit(model="model", **job | more))
        return done, time.perf_counter() - started

    def farm_denoise(self, job, **more):
        """As the baseline's `denoise`: the engine's seconds from the first step to the latents, and those."""
        done, _ = self.farm(job, format="latents", **more)
        seconds = sum(done.metrics.stage_seconds.get(stage, 0) for stage in ("denoising", "decoding"))
        return seconds, latents_of(done)

    def farm_queue(self, jobs, gaps=None):
        """Seconds from the first submission to the last file, how busy the GPU was meanwhile, and the jobs."""
        with utilisation() as readings:
            submitted = []
            for job, gap in zip(jobs, gaps or [0] * len(jobs), strict=True):
                submitted.append(self.client.submit(model="model", **job))
                time.sleep(gap)
            done = [self.finished(job) for job in submitted]
        seconds = (max(job.finished_at for job in done) - done[0].created_at).total_seconds()
        return seconds, statistics.mean(readings or [0]), done

    def first_call_ms(self, job):
        """Its prompt is the last one's, so no text is encoded."""
        spans = []
        for _ in range(12):
            time.sleep(0.1)
            spans.append(self.site.until_denoising(self.worker, model="model", **job))
        return 1000 * statistics.median(spans[1:])
