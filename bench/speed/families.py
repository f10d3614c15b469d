"""One call of a few blocks at full width, for each family: plain, tuned, `lossless` and FP8. Random weights.

./run python -m bench.speed.families [NAME ...]

Families compile side by side, in a process each, and take turns to be timed. Tuned is diffusers'
`compile_repeated_blocks`, for the one shape that it is given. All but plain are replayed as a CUDA
graph where they can be, as the farm's short calls are.
"""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from filelock import FileLock
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

from bench import command_line, timing
from bench.speed.few_blocks import FAMILIES
from farm_worker.calls.call import Call, Denoiser, Position
from farm_worker.speed import attention, fp8
from farm_worker.speed.graphs import Graphs
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.regions import Regions, blocks_of, configure_compiler
from tests.support.distance import distance

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CALLS_TO_CAPTURE = 2
TIMED_CALLS = 7
TIMED_SECONDS = 0.6
MATRIX_SIDE = 8192 if DEVICE.type == "cuda" else 256
KERNEL_KINDS = {"FlashAttnFwd": "FlashAttention-3", "sdpa": "cuDNN's attention", "nvjet": "matrix products"}
"""By a part of the kernel's name."""


@dataclass(frozen=True)
class Timed:
    seconds: float
    distance: float
    """Relative L2 from plain's output."""


@dataclass(frozen=True)
class Result:
    operations: int
    """Plain's floating-point operations in matrix products and attention."""
    ways: dict[str, Timed]


def recipes():
    kernel = next((name for name, kernel in attention.KERNELS.items() if kernel.runs_on(DEVICE)), None)
    lossless = Recipe(compiled=True, rewrites=True, attention_kernel=kernel)
    if not fp8.runs_on(DEVICE):
        return {"lossless": lossless}
    return {"lossless": lossless, "FP8": replace(lossless, fp8_linear=True, fp8_attention=True)}


def best_seconds(work):
    def measure():
        torch.get_device_module(DEVICE).synchronize()
        started = time.perf_counter()
        work()
        torch.get_device_module(DEVICE).synchronize()
        return time.perf_counter() - started

    return min(timing.sample(measure, TIMED_CALLS, within_seconds=TIMED_SECONDS))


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


def describe_kernels(call, count):
    """Where a call's time goes: by kind of kernel, and then the slowest of the rest."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    kinds = Counter()
    rest = Counter()
    for kernel in profile.key_averages():
        kind = next((kind for mark, kind in KERNEL_KINDS.items() if mark in kernel.key), "the rest")
        kinds[kind] += kernel.device_time_total / 1000
        if kind == "the rest":
            rest[f"{kernel.count} x {kernel.key[:130]}"] += kernel.device_time_total / 1000
    summary = ", ".join(f"{kind} {ms:.1f} ms" for kind, ms in kinds.most_common())
    return "\n".join([summary, *(f"    {ms:6.2f} ms  {name}" for name, ms in rest.most_common(count))])


class Family:
    def __init__(self, name, options):
        self._name = name
        self._kernels = options.kernels
        self._lock = FileLock(options.lock)
        self._model, arguments = build(name, toy=options.toy)
        denoiser = Denoiser(name, type(self._model).__name__, (), DEVICE.type)
        self._call = Call(denoiser, (), arguments | {"return_dict": False}, None, Position(), 0)

    def measure(self):
        with self._lock:
            with FlopCounterMode(display=False) as counter:
                wanted = self._run(self._call)
            ways = {"plain": Timed(best_seconds(lambda: self._run(self._call)), distance=0)}
            torch.cuda.empty_cache()
        timing.say(f"{self._name}, plain: {1000 * ways['plain'].seconds:.1f} ms")
        regions = Regions(blocks_of(self._model))
        for way, recipe in recipes().items():
            regions.use(recipe)
            ways[way] = self._measure_compiled(way, wanted)
        torch.compiler.reset()
        tune(self._model)
        ways["tuned"] = self._measure_compiled("tuned", wanted)
        return Result(counter.get_total_flops(), ways)

    def _run(self, call):
        return pytree.tree_leaves(self._model(**call.kwargs))[0]

    def _measure_compiled(self, way, wanted):
        error = distance(self._run(self._call), wanted)  # this compiles
        with self._lock:
            torch.cuda.empty_cache()
            timed = Timed(self._seconds_of_replay(), error)
            torch.cuda.empty_cache()
            kernels = describe_kernels(lambda: self._run(self._call), self._kernels) if self._kernels else ""
            torch.cuda.empty_cache()
        timing.say(f"{self._name}, {way}: {1000 * timed.seconds:.1f} ms, {error:.1%} from plain. {kernels}")
        return timed

    def _seconds_of_replay(self):
        """A call that can't be captured runs as it is."""
        if DEVICE.type != "cuda":
            return best_seconds(lambda: self._run(self._call))
        graphs = Graphs(self._run, timing.say)

        def replay():
            return graphs.launch(self._call, on_check=lambda error: None)()

        for _ in range(CALLS_TO_CAPTURE):
            replay()
        return best_seconds(replay)


@torch.no_grad()
def measure_family(name, options):
    torch.compiler.reset()
    gc.collect()  # the family before
    torch.cuda.empty_cache()
    return Family(name, options).measure()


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
            f"{timed.distance:.1%}",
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
    """A family's process has one core, on which it compiles."""
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    configure_compiler(lambda compiling: None)


def read_options():
    parser = command_line.parser(__doc__)
    parser.add_argument("names", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument(
        "--processes", type=int, default=min(6, os.cpu_count()), help="each needs about 4 GB; Hunyuan's, 20"
    )
    parser.add_argument("--kernels", type=int, default=0, help="also list this many of each call's slowest kernels")
    parser.add_argument("--lock", default=Path(tempfile.gettempdir()) / "gpu.lock", help="is held while timing")
    parser.add_argument("--toy", action="store_true", help="one block and few tokens, to try the script out")
    return parser.parse_args()


def main():
    options = read_options()
    with FileLock(options.lock):
        rate = matrix_rate()
    timing.say(f"torch {torch.__version__}; {rate / 1e12:.0f} TFLOP/s")
    results = {}
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn"), start_process) as pool:
        names = {pool.submit(measure_family, name, options): name for name in options.names}
        for future in as_completed(names):
            name = names[future]
            if error := future.exception():
                print(f"{name} failed:", *traceback.format_exception(error), flush=True)
                continue
            results[name] = future.result()
            timing.say(table_row(name, results[name], rate))
    print_table(results, rate)
    raise SystemExit(len(options.names) - len(results))


if __name__ == "__main__":
    main()
