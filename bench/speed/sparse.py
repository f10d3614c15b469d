"""A call of Wan with sparse attention, beside the same call with dense attention. Random weights.

./run python -m bench.speed.sparse [NAME ...]

The check always runs. With a bound of 0 it chooses dense, which shows what it costs. A FORCED density overrules it.
That shows the kernel's speed, and promises nothing about a trained model.
"""

import math
import statistics
from dataclasses import replace
from unittest import mock

import torch
from diffusers import WanTransformer3DModel

from bench import command_line, timing
from bench.models import WAN_TRANSFORMERS
from bench.speed.call_timing import add_timing_options, before_timing, describe_kernels, recipes, seconds_of_call
from bench.speed.few_blocks import repeat_first
from farm_worker.speed.regions import Regions, blocks_of, configure_compiler
from farm_worker.speed.sparse import check, scope
from farm_worker.speed.sparse.layout import Grid

FORCED_DENSITY = 0.15
CASES = {"1.3b": (Grid(21, 30, 52), 30), "14b": (Grid(21, 45, 80), 8)}
"""The tokens of 81 frames at 480p and at 720p, and how many blocks of the model run."""
ROUNDS = 5
TIMED_SECONDS = 16


def forced_density(density=FORCED_DENSITY):
    """A patch that gives every head this share of its blocks, whatever the check finds."""
    real_check = check.check

    def overruled(blocks, heads, layout):
        verdicts = real_check(blocks, heads, layout)
        return verdicts._replace(counts=torch.full_like(verdicts.counts, math.ceil(density * layout.pooled_blocks)))

    return mock.patch.object(check, "check", overruled)


def ways_to_call(name):
    """Each makes one call, and returns the share of attention that it computed."""
    grid, layers = CASES[name]
    with torch.device("cuda"):
        model = WanTransformer3DModel(**WAN_TRANSFORMERS[name] | {"num_layers": 1}).bfloat16()
        latents = torch.randn(1, 16, grid.frames, 2 * grid.height, 2 * grid.width).bfloat16()
        arguments = (latents, torch.tensor([500.0]), torch.randn(1, 512, 4096).bfloat16())
    repeat_first(model.blocks, layers)
    *_, fastest = recipes().values()
    Regions(blocks_of(model)).use(replace(fastest, sparse_attention=True))

    def dense():
        model(*arguments)
        return 1

    def checked(overruling):
        with overruling, scope.sparse_over(grid) as tally:
            model(*arguments)
        return tally.density.value

    return {
        "dense": dense,
        "when the check chooses dense": lambda: checked(mock.patch.object(check, "BOUND", 0)),
        f"at a FORCED {FORCED_DENSITY:.0%} of blocks": lambda: checked(forced_density()),
    }


def median_seconds(ways):
    """The ways take turns, since the GPU's clock drifts. Each is timed straight after a call of its own."""

    def time_round():
        return {way: seconds_after_warming(call) for way, call in ways.items()}

    rounds = timing.sample(time_round, ROUNDS, within_seconds=TIMED_SECONDS)
    return {way: statistics.median(seconds[way] for seconds in rounds) for way in ways}


def seconds_after_warming(call):
    call()
    return seconds_of_call(call)


def report(name, ways, kernels):
    seconds = median_seconds(ways)
    print(f"Wan {name}, {CASES[name][1]} blocks")
    for way, call in ways.items():
        speed = seconds["dense"] / seconds[way]
        summary = f"{seconds[way]:.4f} s, {speed:.3f}x; density {call():.2f}"
        print(f"  {way}: {summary}. {describe_kernels(call, kernels)}", flush=True)


@torch.no_grad()
def main():
    parser = command_line.parser(__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), help=", ".join(CASES))
    add_timing_options(parser)
    options = parser.parse_args()
    configure_compiler(lambda compiling: None)
    cases = {name: ways_to_call(name) for name in options.names}
    for ways in cases.values():
        for call in ways.values():
            call()
        torch.cuda.empty_cache()
    before_timing(options)
    for name, ways in cases.items():
        report(name, ways, options.kernels)


if __name__ == "__main__":
    main()
