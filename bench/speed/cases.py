"""What is timed. `warm_stock` and `warm_farm` compile, and may run at once; `measure` has the GPU to itself."""

import random
import time
from itertools import product

import numpy as np

from bench.speed import baseline
from bench.speed.bout import Bout, distance, fresh_process, latents_of, used_mb

PROMPT = "a red circle moving left"
FP8_ALONE = {"quality": "fast", "compute_share": 1}


class Case(Bout):
    size, toy_size, steps, calls_a_step, whole = {}, {}, 4, 2, False

    def job(self, steps=None, prompt=PROMPT):
        size = self.toy_size if self.toy else self.size
        return {"prompt": prompt, "seed": 1, "num_inference_steps": steps or self.steps, **size}

    def warm_stock(self):
        self.stock("load", self.folder, self.dtype)
        self.stock("tune", self.whole)
        self.warm_stock_call()
        self.say("tuned diffusers is warm")

    def warm_stock_call(self):
        self.stock("render", [self.job(2)] * (1 + self.whole))

    def warm_farm(self):
        self.start_worker()
        for more in self.qualities():
            done, seconds = self.farm(self.job(2), **more)
            self.say(f"the farm's first job {more or ''} took {seconds:.0f} s: {done.metrics.stage_seconds}")

    def qualities(self):
        return [{}, FP8_ALONE]

    def report(self, what, farm, **baselines):
        """A baseline is its seconds in the pipeline, and its seconds writing the file."""
        ratios = [
            f"{sum(each) / farm:.3f}x {name} ({each[0]:.3f} + {each[1]:.3f} s)" for name, each in baselines.items()
        ]
        self.say(f"{what}: {farm:.3f} s; {'; '.join(ratios)}")

    def farm_beside(self, what, job, more, **baselines):
        done, seconds = self.farm(job, **more)
        self.report(what, seconds, **baselines)
        self.say(f"    {done.metrics.model_dump(exclude_defaults=True)}")
        return done

    def calls_beside(self, steps, plain, tuned=None):
        """Seconds a call, with the solver, and how far the latents end from plain's."""
        calls = steps * self.calls_a_step
        self.say(f"a call: plain {plain[0] / calls:.4f} s" + (f", tuned {tuned[0] / calls:.4f} s" if tuned else ""))
        for more in self.qualities():
            seconds, latents = self.farm_denoise(self.job(steps), **more)
            name, off = "FP8" if more else "lossless", distance(latents, plain[1])
            self.say(f"a call, {name}: {seconds / calls:.4f} s, {plain[0] / seconds:.3f}x plain; {off} off")


class SmallWan(Case):
    size, toy_size = {"width": 832, "height": 480, "num_frames": 81}, {"width": 96, "height": 64, "num_frames": 9}

    def measure(self):
        whole, few = self.job(50, "a blue square"), self.job(4, "a green triangle")
        tuned, tuned_few = (self.stock("render", [job]) for job in (whole, few))
        self.stock("untune")
        self.stock("render", [self.job(1)])
        plain, plain_few = (self.stock("render", [job]) for job in (whole, few))
        call = self.stock("denoise", self.job(4))
        self.end_stock()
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
        self.start_worker()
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
        self.start_worker()
        for more in self.qualities():
            self.farm(self.job(1), format="latents", **more)

    def measure(self):
        tuned = self.stock("denoise", self.job())
        self.stock("untune")
        self.stock("denoise", self.job(1) | {"guidance_scale": 1})
        plain = self.stock("denoise", self.job())
        self.end_stock()
        self.calls_beside(self.steps, plain, tuned)
        self.restart_and_sleep()
        self.on_a_24_gb_card()

    def restart_and_sleep(self):
        one_call = self.job(1) | {"guidance_scale": 1, "format": "latents"}
        self.site.kill(self.worker)
        started = time.perf_counter()
        self.start_worker()
        loaded = time.perf_counter() - started
        (_, first), (_, usual) = self.farm(one_call), self.farm(one_call)
        self.say(
            f"restart: up and loaded in {loaded:.1f} s; its first call takes {first - usual:.1f} s more than later"
        )
        self.say(
            f"    the first decode, and the next: {[self.farm(self.job(1))[0].metrics.stage_seconds for _ in range(2)]}"
        )
        worker, awake = self.record().id, used_mb()
        self.client.sleep(worker)
        asleep, started = used_mb(), time.perf_counter()
        self.client.wake(worker)
        self.farm(one_call)
        woken, cold = time.perf_counter() - started - usual, loaded + first - usual
        self.say(f"sleep: {awake} MB to {asleep} MB, {1 - asleep / awake:.1%} freed")
        self.say(f"until it renders: {woken:.2f} s from sleep, {cold:.1f} s from cold: {cold / woken:.1f}x")

    def on_a_24_gb_card(self):
        self.site.kill(self.worker)
        time.sleep(2)
        with fresh_process() as ballast:
            ballast.submit(baseline.leave_free, 24 * 2**30).result()
            self.start_worker()
            done, seconds = self.farm(self.job(2))
        outcomes = [attempt.outcome for attempt in done.attempts]
        self.say(f"with 24 GiB free: {outcomes} in {seconds:.0f} s; {done.metrics.model_dump(exclude_defaults=True)}")


class Flux(Case):
    size, toy_size, steps, calls_a_step = {"width": 1024, "height": 1024}, {"width": 64, "height": 64}, 28, 1

    def warm_farm(self):
        """There is no room for FP8 until the baseline has gone."""
        self.start_worker()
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
    whole, tuned_jobs, plain_jobs = True, 64, 32

    def qualities(self):
        return [{}]

    def mix(self, seed, count=64):
        chance = random.Random(seed)
        words = list(
            product(
                ["red", "green", "blue", "yellow", "purple", "white"],
                ["circle", "square", "triangle"],
                ["left", "right", "up", "down"],
            )
        )
        steps = [20, 30, 25, 25] * (count // 4)
        return [
            self.job(2 if self.toy else each, " ".join(prompt) + " moving" * seed)
            | {"seed": chance.randrange(10**6), "guidance_scale": round(chance.uniform(4, 9), 1)}
            for each, prompt in zip(steps, chance.sample(words, count), strict=True)
        ]

    def warm_farm(self):
        super().warm_farm()
        for count in (16, 12, 8, 4):
            self.farm_queue([job | {"num_inference_steps": 6 + i % 8} for i, job in enumerate(self.mix(0, count))])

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
    size, whole, tuned_jobs, plain_jobs = Flux.size, False, 8, 8


CASES = {
    "sd15": (Mix, "float16"),
    "sdxl": (LargeMix, "float16"),
    "1.3b": (SmallWan, "bfloat16"),
    "5b": (MiddleWan, "bfloat16"),
    "flux": (Flux, "bfloat16"),
    "14b": (LargeWan, "bfloat16"),
}
