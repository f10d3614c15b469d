"""The cases of FLUX.1 and Stable Diffusion."""

import random
from itertools import product

import numpy as np

from bench.speed.case import FP8_ALONE, Case
from bench.speed.comparison import distance, latents_of
from farm_worker.calls.batch_sizer import GROUPS


class Flux(Case):
    size, toy_size, steps, calls_a_step = {"width": 1024, "height": 1024}, {"width": 64, "height": 64}, 28, 1

    def warm_farm(self):
        """There is no room for FP8 until the baseline has gone."""
        self.farm(self.job(2))

    def measure(self):
        tuned = self.stock("render", [self.job(prompt="blue")])
        self.stock("untune")
        self.stock("render", [self.job(2)])
        plain, call = self.stock("render", [self.job(prompt="blue")]), self.stock("denoise", self.job())
        self.end_stock()
        self.farm(self.job(4), **FP8_ALONE)
        self.farm(self.job(4))
        self.farm_beside("28 steps, lossless", self.job(prompt="blue"), {}, plain=plain, tuned=tuned)
        self.calls_beside(self.steps, call)
        seconds, busy, _ = self.farm_queue(
            [self.job(prompt=colour) for colour in ("green", "white", "yellow", "purple")]
        )
        self.say(f"a queue of four: {seconds:.2f} s, GPU {busy:.1f}% busy")


class Mix(Case):
    """64 jobs that arrive within about three seconds. A baseline may be timed on the first few, which are typical."""

    size, toy_size = {"width": 512, "height": 512}, Flux.toy_size
    whole, tuned_jobs, plain_jobs, most_in_a_call = True, 64, 32, 16

    def qualities(self):
        return [{}]

    def mix(self, seed):
        chance = random.Random(seed)
        words = list(
            product(
                ["red", "green", "blue", "yellow", "purple", "white"],
                ["circle", "square", "triangle"],
                ["left", "right", "up", "down"],
            )
        )
        steps = [20, 30, 25, 25] * 16
        return [
            self.job(2 if self.toy else each, " ".join(prompt) + " moving" * seed)
            | {"seed": chance.randrange(10**6), "guidance_scale": round(chance.uniform(4, 9), 1)}
            for each, prompt in zip(steps, chance.sample(words, 64), strict=True)
        ]

    def warm_farm(self):
        """Each number of jobs in a call is planned and captured once, as the baseline's one number is."""
        super().warm_farm()
        for count in (group for group in GROUPS if group <= self.most_in_a_call):
            self.client.generate_batch([self.job(count // 2 + 4) | {"model": "model"}] * count)

    def scaled(self, first):
        return [seconds * 64 / len(first) for seconds in self.stock("render", first[:2] if self.toy else first)]

    def measure(self):
        jobs, gaps = self.mix(1), list(np.random.default_rng(0).exponential(0.045, 64))
        tuned = self.scaled(jobs[: self.tuned_jobs])
        self.stock("untune")
        self.stock("render", [self.job(2)])
        plain, call = self.scaled(jobs[: self.plain_jobs]), self.stock("denoise", self.job(25))
        self.end_stock()
        seconds, busy, done = self.farm_queue(jobs, gaps)
        self.report("64 jobs", seconds, plain=plain, tuned=tuned)
        self.say(f"    GPU {busy:.1f}% busy; up to {max(job.metrics.max_batch for job in done)} jobs a call")
        among = self.farm_queue([job | {"format": "latents"} for job in (*jobs[:3], self.job(25), *jobs[3:5])])[2][3]
        self.say(f"a job among {among.metrics.max_batch} ends {distance(latents_of(among), call[1])} off")
        self.say(f"one job alone: {self.farm(self.job(25))[1]:.3f} s; plain {call[0]:.3f} s up to its latents")
        self.say(f"from submission to the first call: {self.first_call_ms(self.job(2)):.1f} ms")


class LargeMix(Mix):
    size, whole, tuned_jobs, plain_jobs, most_in_a_call = Flux.size, False, 8, 8, 8
