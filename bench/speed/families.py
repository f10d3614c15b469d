"""One call of a few blocks at full width, for each family: plain, tuned, `lossless` and FP8. Random weights.

./run python -m bench.speed.families [NAME ...]

Everything compiles first, in several processes. Then one call is timed at a time, with the GPU to
itself. Tuned is diffusers' `compile_repeated_blocks`, for the one shape that it is given. All but
plain are replayed as a CUDA graph where they can be, as the farm's short calls are.
"""

import gc
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

from bench import command_line, timing
from bench.speed.call_timing import (
    DEVICE,
    add_timing_options,
    before_timing,
    best_seconds,
    describe_kernels,
    recipes,
    steady_seconds,
)
from bench.speed.few_blocks import FAMILIES
from farm_worker.calls.call import Call, Denoiser, Position
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.graphs import Graphs
from farm_worker.speed.regions import Regions, blocks_of, configure_compiler

CALLS_TO_CAPTURE = 2
MATRIX_SIDE = 8192 if DEVICE.type == "cuda" else 256


@dataclass(frozen=True)
class Timed:
    seconds: float
    output: np.ndarray
    kernels: str
    """Where the time goes, if that was asked for."""


@dataclass(frozen=True)
class Result:
    operations: int
    """Plain's floating-point operations in matrix products and attention."""
    ways: dict[str, Timed]

    def distance_from_plain(self, way):
        return relative_l2(torch.from_numpy(self.ways[way].output), torch.from_numpy(self.ways["plain"].output))


def matrix_rate():
    """The operations a second of a large product in bfloat16."""
    matrix = torch.randn(MATRIX_SIDE, MATRIX_SIDE, dtype=torch.bfloat16, device=DEVICE)
    return 2 * MATRIX_SIDE**3 / best_seconds(lambda: matrix @ matrix.T)


def build(name, *, toy):
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with DEVICE:
        model, arguments = FAMILIES[name](toy)
    torch.set_default_dtype(torch.float32)
    return model.to(DEVICE).eval(), arguments


def tune(model):
    """Every block that the farm would compile, which for some families is more than they declare."""
    model._repeated_blocks = sorted({type(block).__name__ for block in blocks_of(model).values()})
    model.compile_repeated_blocks(dynamic=False)


class Variant:
    """One family, run in one way. Its weights and inputs are the same in every process."""

    def __init__(self, name, way, options):
        self._way = way
        self._kernels = options.kernels
        self._model, arguments = build(name, toy=options.toy)
        denoiser = Denoiser(name, type(self._model).__name__, (), DEVICE.type)
        self._call = Call(denoiser, (), arguments | {"return_dict": False}, None, Position(), 0)
        if way == "tuned":
            tune(self._model)
        elif way != "plain":
            Regions(blocks_of(self._model)).use(recipes()[way])

    def compile(self):
        """Torch keeps the code for the next model of this shape."""
        self.run()

    def count_and_measure(self):
        with FlopCounterMode(display=False) as counter:
            self.run()
        return Result(counter.get_total_flops(), {self._way: self.measure()})

    def measure(self):
        output = self.run().float().cpu().numpy()
        replays = self._way != "plain" and DEVICE.type == "cuda"
        work = self._captured() if replays else self.run
        seconds = steady_seconds(work)
        return Timed(seconds, output, describe_kernels(work, self._kernels))

    def run(self, call=None):
        return pytree.tree_leaves(self._model(**(call or self._call).kwargs))[0]

    def _captured(self):
        """A call that can't be captured runs as it is."""
        graphs = Graphs(self.run, timing.say)

        def replay():
            return graphs.launch(self._call, on_check=lambda error: None)()

        for _ in range(CALLS_TO_CAPTURE):
            replay()
        return replay


@torch.no_grad()
def apply_to_variant(action, name, way, options):
    """Build a variant for one action, and then free its memory for the other processes."""
    result = action(Variant(name, way, options))
    gc.collect()
    torch.cuda.empty_cache()
    return result


class Processes:
    """Each variant is timed in the process that compiled it."""

    def __init__(self, options, stack):
        context = multiprocessing.get_context("spawn")
        self._options = options
        self._all = [
            stack.enter_context(ProcessPoolExecutor(1, context, start_process)) for _ in range(options.processes)
        ]
        self._idle = SimpleQueue()
        for process in self._all:
            self._idle.put(process)
        self._by_variant = {}

    def compile_all(self):
        """A variant that fails here raises again when it is measured."""
        with ThreadPoolExecutor(len(self._all)) as threads:
            for name in self._options.names:
                for way in [*reversed(recipes()), "tuned"]:
                    threads.submit(self._compile, name, way)

    def measure(self, name):
        result = self._apply(Variant.count_and_measure, name, "plain")
        for way in ["tuned", *recipes()]:
            result.ways[way] = self._apply(Variant.measure, name, way)
        for way, timed in result.ways.items():
            timing.say(f"{name}, {way}: {1000 * timed.seconds:.1f} ms. {timed.kernels}")
        return result

    def _compile(self, name, way):
        process = self._by_variant[name, way] = self._idle.get()
        try:
            seconds = timing.seconds_of(self._apply, Variant.compile, name, way)
        finally:
            self._idle.put(process)
        timing.say(f"{name}, {way}: compiled in {seconds:.0f} s")

    def _apply(self, action, name, way):
        process = self._by_variant.get((name, way), self._all[0])
        return process.submit(apply_to_variant, action, name, way, self._options).result()


def table_row(name, result, rate):
    plain = result.ways["plain"].seconds
    tuned = result.ways["tuned"].seconds
    cells = [name, f"{1000 * plain:.1f} ms", f"{plain / tuned:.2f}"]
    for way in recipes():
        timed = result.ways[way]
        share = result.operations / timed.seconds / rate
        cells += [
            f"{plain / timed.seconds:.2f}",
            f"{tuned / timed.seconds:.2f}",
            f"{result.distance_from_plain(way):.1%}",
            f"{share:.0%}",
        ]
    return f"| {' | '.join(cells)} |"


def print_table(results, rate):
    titles = ["Family", "Plain", "Tuned, x plain"]
    for way in recipes():
        titles += [f"{way}, x plain", "x tuned", "From plain", "Of the bf16 rate"]
    print(f"\nA large matrix product in bfloat16 runs at {rate / 1e12:.0f} TFLOP/s.\n")
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name, result in results.items():
        print(table_row(name, result, rate), flush=True)


def start_process():
    """A process has one core, on which it compiles."""
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    configure_compiler(lambda compiling: None)


def read_options():
    parser = command_line.parser(__doc__)
    parser.add_argument("names", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument(
        "--processes", type=int, default=min(6, os.cpu_count()), help="each needs about 4 GB; Hunyuan's, 20"
    )
    add_timing_options(parser)
    parser.add_argument("--toy", action="store_true", help="one block and few tokens, to try the script out")
    return parser.parse_args()


def main():
    options = read_options()
    results = {}
    with ExitStack() as stack:
        processes = Processes(options, stack)
        processes.compile_all()
        before_timing(options)
        rate = matrix_rate()
        timing.say(f"torch {torch.__version__}; {rate / 1e12:.0f} TFLOP/s")
        for name in options.names:
            try:
                results[name] = processes.measure(name)
            except RuntimeError:
                print(f"{name} failed:", traceback.format_exc(), flush=True)
                continue
            timing.say(table_row(name, results[name], rate))
        print_table(results, rate)
    raise SystemExit(len(options.names) - len(results))


if __name__ == "__main__":
    main()
