"""Times single calls of a denoiser, outside a farm, and says which kernels the time goes to."""

import statistics
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace

import torch

from bench import timing
from farm_worker.speed import attention, fp8
from farm_worker.speed.recipe import Recipe

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TIMED_CALLS = 7
TIMED_SECONDS = 0.6
SETTLING_SECONDS = 0.25
STEADY_SECONDS = 1.0
KERNEL_KINDS = {"FlashAttnFwd": "FlashAttention-3", "sdpa": "cuDNN's attention", "nvjet": "matrix products"}
"""By a part of the kernel's name."""


def recipes():
    kernel = next((name for name, kernel in attention.KERNELS.items() if kernel.runs_on(DEVICE)), None)
    lossless = Recipe(compiled=True, rewrites=True, attention_kernel=kernel)
    if not fp8.runs_on(DEVICE):
        return {"lossless": lossless}
    return {"lossless": lossless, "FP8": replace(lossless, fp8_linear=True, fp8_attention=True)}


def add_timing_options(parser):
    parser.add_argument("--kernels", type=int, default=0, help="also list this many of each call's slowest kernels")
    parser.add_argument("--before-timing", metavar="COMMAND", help="runs after compiling; it may wait for a quiet GPU")


def before_timing(options):
    if options.before_timing:
        subprocess.run(["sh", "-c", options.before_timing], check=True)


def seconds_of_call(work):
    torch.get_device_module(DEVICE).synchronize()
    started = time.perf_counter()
    work()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - started


def best_seconds(work):
    return min(timing.sample(lambda: seconds_of_call(work), TIMED_CALLS, within_seconds=TIMED_SECONDS))


def steady_seconds(work):
    """The mean of calls that follow one another, as a job's do.

    An idle GPU has a higher clock than its power limit lets it keep, so the first calls are up to a tenth quicker.
    """

    def repeat_for(seconds):
        return timing.sample(lambda: seconds_of_call(work), sys.maxsize, within_seconds=seconds)

    repeat_for(SETTLING_SECONDS)
    return statistics.mean(repeat_for(STEADY_SECONDS))


def describe_kernels(work, count):
    """Where a call's time goes: by kind of kernel, and then the `count` slowest of the rest. Nothing, for none."""
    if not count:
        return ""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        seconds_of_call(work)
    kinds = Counter()
    rest = Counter()
    for kernel in profile.key_averages():
        kind = next((kind for mark, kind in KERNEL_KINDS.items() if mark in kernel.key), "the rest")
        kinds[kind] += kernel.device_time_total / 1000
        if kind == "the rest":
            rest[f"{kernel.count} x {kernel.key[:130]}"] += kernel.device_time_total / 1000
    summary = ", ".join(f"{kind} {ms:.1f} ms" for kind, ms in kinds.most_common())
    return "\n".join([summary, *(f"    {ms:6.2f} ms  {name}" for name, ms in rest.most_common(count))])
