"""A call of Wan with sparse attention, beside the same call with dense attention. Random weights.

./run python -m bench.speed.sparse [NAME ...]

The check always runs. With a bound of 0 it chooses dense, which shows what it costs. A FORCED density overrules it.
That shows the kernel's speed, and promises nothing about a trained model.
"""

import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from diffusers import WanTransformer3DModel
from filelock import FileLock

from bench.models import WAN_TRANSFORMERS
from bench.speed.families import best_seconds, recipes
from farm_worker.speed.regions import Regions, blocks_of, configure_compiler
from farm_worker.speed.sparse import check, scope
from farm_worker.speed.sparse.layout import Grid

FORCED_DENSITY = 0.15
CASES = {"1.3b": (Grid(21, 30, 52), 30), "14b": (Grid(21, 45, 80), 4)}
"""The tokens of 81 frames at 480p and at 720p, and how many blocks of the model run."""
ROUNDS = 2
GPU_LOCK = Path(tempfile.gettempdir()) / "gpu.lock"


def forced_density(density=FORCED_DENSITY):
    """A patch that gives every head this share of its blocks, whatever the check finds."""
    real_check = check.check

    def overruled(blocks, heads, layout):
        verdicts = real_check(blocks, heads, layout)
        return verdicts._replace(counts=torch.full_like(verdicts.counts, math.ceil(density * layout.pooled_blocks)))

    return mock.patch.object(check, "check", overruled)


def ways_to_call(name):
    grid, layers = CASES[name]
    with torch.device("cuda"):
        model = WanTransformer3DModel(**WAN_TRANSFORMERS[name] | {"num_layers": layers}).bfloat16()
        latents = torch.randn(1, 16, grid.frames, 2 * grid.height, 2 * grid.width).bfloat16()
        arguments = (latents, torch.tensor([500.0]), torch.randn(1, 512, 4096).bfloat16())
    *_, fastest = recipes().values()
    Regions(blocks_of(model)).use(replace(fastest, sparse_attention=True))

    def checked(overruling):
        with overruling, scope.sparse_over(grid) as tally:
            model(*arguments)
        return tally.density.value

    return {
        "dense": lambda: model(*arguments),
        "when the check chooses dense": lambda: checked(mock.patch.object(check, "BOUND", 0)),
        f"at a FORCED {FORCED_DENSITY:.0%} of blocks": lambda: checked(forced_density()),
    }


def report(name, ways):
    densities = {way: call() for way, call in ways.items()}
    seconds = {way: [] for way in ways}
    with FileLock(GPU_LOCK):
        for _ in range(ROUNDS):  # in turns, since the GPU's clock drifts
            for way, call in ways.items():
                seconds[way].append(best_seconds(call))
    dense = min(seconds.pop("dense"))
    print(f"Wan {name}, {CASES[name][1]} blocks, dense: {dense:.4f} s")
    for way, times in seconds.items():
        print(f"    {way}: {min(times):.4f} s, {dense / min(times):.3f}x; density {densities[way]:.2f}", flush=True)


@torch.no_grad()
def main():
    configure_compiler(lambda compiling: None)
    for name in sys.argv[1:] or CASES:
        report(name, ways_to_call(name))


if __name__ == "__main__":
    main()
