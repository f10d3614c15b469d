"""The step cache on two small trained models, beside an even one that makes as many calls. It runs on a CPU.

./run python -m bench.speed.step_cache [demo] [cifar-ddim] [cifar-ddpm] [--seeds N] [--first-seed N]

Each figure is the mean PSNR of the 8-bit frames against the same seed with every step computed.
The cache's constants were chosen on seeds below 200.
"""

import math
import statistics
import tempfile
from collections import defaultdict, deque
from pathlib import Path
from unittest import mock

import numpy as np
from torch.utils import _pytree as pytree

from bench import command_line
from farm.models.presets import DEMO_SOURCE
from farm_worker.speed.step_schedule import budget
from tests.support.engine_harness import EngineHarness

CIFAR = "google/ddpm-cifar10-32"
MODELS = {
    "demo": (DEMO_SOURCE, {}, [(50, None), (30, None), (20, None), (12, None), (50, 0.25), (20, 0.3), (12, 0.5)]),
    "cifar-ddim": (CIFAR, {"pipeline": "DDIMPipeline"}, [(50, None), (50, 0.25), (20, None)]),
    "cifar-ddpm": (CIFAR, {}, [(50, None)]),
}
"""The source, its options, and the steps and shares to try."""
PROMPTS = ("a red circle moving left", "a blue square moving up", "a green triangle moving right")
LEAST_SQUARED_ERROR = 1e-4


class EvenCache:
    """Computes evenly spaced steps, and follows the line through the last two answers in between."""

    def __init__(self, share, on_hit, errors):
        self._share = share
        self._answers = defaultdict(lambda: deque(maxlen=2))

    def __call__(self, call, ask):
        step = call.position.step
        answers = self._answers[call.ordinal]
        if step in self._computed_steps(call.position.steps):
            output = ask(call)
            answers.append((step, pytree.tree_map(lambda leaf: leaf.clone(), output)))
            return output
        (older_step, older), (newer_step, newer) = answers
        weight = (step - older_step) / (newer_step - older_step)
        return pytree.tree_map(lambda start, end: start.lerp(end, weight), older, newer)

    def _computed_steps(self, steps):
        count = budget(steps, self._share)
        return [0, *(1 + round(number * (steps - 2) / (count - 2)) for number in range(count - 1))]


def psnr(found, wanted):
    squared_error = np.square(found.astype(float) - wanted).mean()
    return 10 * math.log10(255**2 / max(squared_error, LEAST_SQUARED_ERROR))


def compare(engine, job, share, wanted):
    """The PSNR of the farm's cache, and of the even one."""
    fast = job | {"quality": "fast", "compute_share": share}
    own = engine.start(**fast)
    own_psnr = psnr(own.frames(), wanted)
    with mock.patch("farm_worker.engine.render.job.StepCache", EvenCache):
        even = engine.start(**fast)
        even_psnr = psnr(even.frames(), wanted)
    assert own.task.computed == even.task.computed
    return own_psnr, even_psnr


def report(name, seeds, scratch):
    source, options, cases = MODELS[name]
    engine = EngineHarness(source, scratch, **options)
    in_full = {}
    for steps, share in cases:
        pairs = []
        for seed in seeds:
            job = {"seed": seed, "num_inference_steps": steps}
            if source == DEMO_SOURCE:
                job["prompt"] = PROMPTS[seed % len(PROMPTS)]
            if (steps, seed) not in in_full:
                in_full[steps, seed] = engine.render(**job)
            pairs.append(compare(engine, job, share, in_full[steps, seed]))
        own, even = map(statistics.fmean, zip(*pairs, strict=True))
        wins = sum(own_psnr >= even_psnr for own_psnr, even_psnr in pairs)
        print(
            f"{name}, {budget(steps, share)} of {steps} steps: {own:.1f} dB; evenly, {even:.1f} dB; "
            f"no worse on {wins} of {len(pairs)} seeds",
            flush=True,
        )


def main():
    parser = command_line.parser(__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--first-seed", type=int, default=200)
    options = parser.parse_args()
    for name in options.names:
        with tempfile.TemporaryDirectory() as scratch:
            report(name, range(options.first_seed, options.first_seed + options.seeds), Path(scratch))


if __name__ == "__main__":
    main()
