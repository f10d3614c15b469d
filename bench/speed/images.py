"""The cases of FLUX.1 and Stable Diffusion."""

import random
from itertools import product

import numpy as np

from bench.speed.baseline import RenderSeconds
from bench.speed.case import FP8_ALONE, LOSSLESS, Case, latents_off
from bench.speed.comparison import latents_of
from farm_worker.calls.batch_sizer import COMPILED_BATCH_SIZES

TOY_SIZE = {"width": 64, "height": 64}
QUEUE_LENGTH = 64
SAMPLED_JOBS = 8
MEAN_GAP_SECONDS = 0.045
COLOURS = ["red", "green", "blue", "yellow", "purple", "white"]
SHAPES = ["circle", "square", "triangle"]
DIRECTIONS = ["left", "right", "up", "down"]


class Flux(Case):
    size = {"width": 1024, "height": 1024}
    toy_size = TOY_SIZE
    steps = 28
    calls_per_step = 1

    def warm_farm(self):
        """Compile `lossless` only: there is no room for FP8 until the baseline has gone."""
        self.farm_render(self.request(steps=2))

    def measure(self):
        request = self.request(prompt="blue")
        tuned = self.baseline("render", [request])
        self.baseline("untune")
        self.baseline("render", [self.request(steps=2)])
        plain = self.baseline("render", [request])
        plain_calls = self.baseline("denoise", self.request())
        self.end_baseline()

        self.farm_render(self.request(steps=4), **FP8_ALONE)
        self.farm_render(self.request(steps=4))
        self.compare_job("28 steps, lossless", request, plain=plain, tuned=tuned)
        self.compare_calls(plain_calls)
        queue = self.farm_queue([self.request(prompt=colour) for colour in ("green", "white", "yellow", "purple")])
        self.say(f"a queue of four: {queue.seconds:.2f} s, GPU {queue.busy_percent:.1f}% busy")


class Sd15Queue(Case):
    """64 jobs that arrive within about three seconds. A baseline may be timed on the first few, which are typical."""

    size = {"width": 512, "height": 512}
    toy_size = TOY_SIZE
    steps = 25
    qualities = {"lossless": LOSSLESS}
    baseline_is_one_graph = True
    largest_batch = 16

    def warm_farm(self):
        """Each batch size is planned and captured once, as the baseline's one size is. So is the text encoder."""
        super().warm_farm()
        self.client.generate_batch([self.request(steps=2, prompt=colour, model="model") for colour in COLOURS])
        for batch_size in COMPILED_BATCH_SIZES:
            if batch_size <= self.largest_batch:
                request = self.request(steps=batch_size + 4, model="model")
                self.client.generate_batch([request] * batch_size)

    def measure(self):
        requests = self._varied_requests()
        tuned = self._baseline_for_whole_queue(requests)
        self.baseline("untune")
        self.baseline("render", [self.request(steps=2)])
        plain = self._baseline_for_whole_queue(requests)
        plain_calls = self.baseline("denoise", self.request())
        self.end_baseline()

        gaps = list(np.random.default_rng(0).exponential(MEAN_GAP_SECONDS, QUEUE_LENGTH))
        queue = self.farm_queue(requests, gaps)
        self.report(f"{QUEUE_LENGTH} jobs", queue.seconds, plain=plain, tuned=tuned)
        largest_batch = max(job.metrics.max_batch for job in queue.jobs)
        self.say(f"    GPU {queue.busy_percent:.1f}% busy; up to {largest_batch} jobs a call")
        self._compare_stacked_latents(requests, plain_calls.latents)
        alone = self.farm_render(self.request())
        self.say(f"one job alone: {alone.seconds:.3f} s; plain {plain_calls.seconds:.3f} s up to its latents")
        self.say(f"from submission to the first call: {self.ms_until_first_call(self.request(steps=2)):.1f} ms")

    def _varied_requests(self):
        chance = random.Random(1)
        prompts = chance.sample(list(product(COLOURS, SHAPES, DIRECTIONS)), QUEUE_LENGTH)
        steps = [2] if self.toy else [20, 30, 25, 25]
        return [
            self.request(
                steps=steps[number % len(steps)],
                prompt=" ".join([*words, "moving"]),
                seed=chance.randrange(10**6),
                guidance_scale=round(chance.uniform(4, 9), 1),
            )
            for number, words in enumerate(prompts)
        ]

    def _baseline_for_whole_queue(self, requests):
        """Only the last file's writing isn't hidden behind a later job, so that isn't scaled up."""
        timed = requests if self.whole else requests[:SAMPLED_JOBS]
        seconds = self.baseline("render", timed)
        return RenderSeconds(seconds.pipeline * len(requests) / len(timed), seconds.writing)

    def _compare_stacked_latents(self, others, plain_latents):
        requests = [*others[:3], self.request(), *others[3:5]]
        job = self.farm_queue([request | {"format": "latents"} for request in requests]).jobs[3]
        self.say(f"a job among {job.metrics.max_batch} ends {latents_off(latents_of(job), plain_latents)}")


class SdxlQueue(Sd15Queue):
    size = {"width": 1024, "height": 1024}
    baseline_is_one_graph = False
    largest_batch = 8
