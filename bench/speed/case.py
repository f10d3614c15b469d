"""A model's benchmark. `warm_stock` and `warm_farm` compile, and may run at once; `measure` has the GPU to itself."""

from bench.speed.comparison import Bout, distance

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
