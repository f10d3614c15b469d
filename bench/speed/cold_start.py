"""A worker's first pictures with no compile cache, and how long it then compiles while it is idle.

./run python -m bench.speed.cold_start sd15

The engine runs in this process, on a GPU. The idle time is what the first picture would wait if it compiled first.
"""

import os
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from bench import command_line, models
from bench.speed import nvidia_smi
from tests.support.engine_harness import EngineHarness

JOB = {"prompt": "a red circle"}
TOY_JOB = {"width": 64, "height": 64, "num_inference_steps": 2}


def time_picture(label, engine, job):
    started = time.perf_counter()
    take = engine.start(**job)
    take.file()
    seconds = time.perf_counter() - started
    metrics = take.metrics()
    how = "compiled" if metrics.compiled else "uncompiled"
    print(f"{label}: {seconds:.2f} s, {metrics.computed_calls} calls, {how}; {metrics.stage_seconds}", flush=True)


def time_rehearsal(engine):
    chances = [time.perf_counter()]

    def is_wanted():
        chances.append(time.perf_counter())
        return False

    engine.engine.rehearse(is_wanted)
    longest = max((later - earlier for earlier, later in pairwise(chances)), default=0)
    print(f"Compiling while idle: {chances[-1] - chances[0]:.0f} s. A job would wait {longest:.1f} s at most.")


def main():
    parser = command_line.parser(__doc__)
    parser.add_argument("name", choices=["sd15", "sdxl", "flux"])
    parser.add_argument("--toy", action="store_true", help="a tiny model, to try the script out")
    parser.add_argument("--no-idling", action="store_true", help="time only the pictures before it compiles")
    parser.add_argument("--before-timing", help="a shell command, such as one that waits until the GPU is free")
    options = parser.parse_args()
    name = options.name
    job = JOB | TOY_JOB if options.toy else JOB
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "compiled")
        os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")
        os.environ["CUDA_CACHE_PATH"] = str(scratch / "cuda")
        with models.fresh_process() as builder:
            builder.submit(models.save, name, scratch / name, toy=options.toy).result()
        on_gpu = {"device": "cuda", "dtype": models.dtype_of(name)} if nvidia_smi.HAS_GPU else {}
        engine = EngineHarness(scratch / name, scratch / "work", compile="auto", **on_gpu)
        if options.before_timing:
            subprocess.run(options.before_timing, shell=True, check=True)
        time_picture("The first picture", engine, job)
        time_picture("The second", engine, job)
        if not options.no_idling:
            time_rehearsal(engine)
            time_picture("The first after that", engine, job)
            time_picture("The next", engine, job)
        print(*engine.notes(), sep="\n")


if __name__ == "__main__":
    main()
