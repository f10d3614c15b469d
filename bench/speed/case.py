"""What every model's benchmark does: compile both sides, and report the farm's times beside the baseline's."""

from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

from bench.speed.comparison import Comparison
from farm_worker.speed.distance import relative_l2

PROMPT = "a red circle moving left"
LOSSLESS = {"quality": "lossless"}
FAST = {"quality": "fast"}
FP8_ALONE = FAST | {"compute_share": 1}
"""`fast` without its step cache."""


def latents_off(found, wanted):
    return f"{relative_l2(torch.from_numpy(found), torch.from_numpy(wanted)):.2%} off"


class Case(Comparison):
    size = {}
    toy_size = {}
    steps = 4
    calls_per_step = 2
    qualities = {"lossless": LOSSLESS, "FP8": FP8_ALONE}
    baseline_is_one_graph = False
    both_sides_fit = True
    """Whether the card holds the baseline's model and the farm's, so that they can compile at the same time."""

    def measure(self):
        """Time both sides. It has the GPU to itself."""
        raise NotImplementedError

    def prepare(self):
        self.build()
        with ThreadPoolExecutor(2 if self.both_sides_fit else 1) as pool:
            for warming in as_completed([pool.submit(self.warm_baseline), pool.submit(self.warm_farm)]):
                if error := warming.exception():
                    self.say(f"failed: {error!r}")
                    raise error

    def request(self, steps=None, prompt=PROMPT, **more):
        size = self.toy_size if self.toy else self.size
        return {"prompt": prompt, "seed": 1, "num_inference_steps": steps or self.steps, **size, **more}

    def warm_baseline(self):
        self.baseline("load", self.folder, self.dtype)
        self.baseline("tune", as_one_graph=self.baseline_is_one_graph)
        self.compile_baseline()
        self.say("tuned diffusers is warm")

    def compile_baseline(self):
        self.baseline("render", [self.request(steps=2)])
        if self.baseline_is_one_graph:  # the second job captures it
            self.baseline("render", [self.request(steps=2)])

    def warm_farm(self):
        for name, quality in self.qualities.items():
            first = self.farm_render(self.request(steps=2), **quality)
            self.say(f"the farm's first {name} job took {first.seconds:.0f} s: {first.job.metrics.stage_seconds}")

    def report(self, title, farm_seconds, **baselines):
        """Each keyword is a baseline's RenderSeconds."""
        ratios = [
            f"{seconds.total / farm_seconds:.3f}x {name} ({seconds.pipeline:.3f} + {seconds.writing:.3f} s)"
            for name, seconds in baselines.items()
        ]
        self.say(f"{title}: {farm_seconds:.3f} s; {'; '.join(ratios)}")

    def compare_job(self, title, request, **baselines):
        timed = self.farm_render(request)
        self.report(title, timed.seconds, **baselines)
        self.say(f"    {timed.job.metrics.model_dump(exclude_defaults=True)}")
        return timed

    def compare_calls(self, plain, tuned=None):
        """Report the seconds of a call, with the solver's, and how far the latents end from plain diffusers'.

        Returns what each quality denoised.
        """
        denoised = {name: self.farm_denoise(self.request(), **quality) for name, quality in self.qualities.items()}
        calls = self.steps * self.calls_per_step
        self.say(f"a call, plain: {plain.seconds / calls:.4f} s")
        if tuned:
            self.say(f"a call, tuned: {tuned.seconds / calls:.4f} s")
        for name, farm in denoised.items():
            self.say(
                f"a call, {name}: {farm.seconds / calls:.4f} s, {plain.seconds / farm.seconds:.3f}x plain; "
                + latents_off(farm.latents, plain.latents)
            )
        return denoised
