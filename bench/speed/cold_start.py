"""A worker's first pictures with no compile cache, and how long it then compiles while it is idle.

./run python -m bench.speed.cold_start sd15

The engine runs in this process, on a GPU. The idle time is what the first picture would wait if it compiled first.
"""

import os
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from bench import command_line, models
from tests.support.engine_harness import EngineHarness

JOB = {"prompt": "a red circle"}


def time_picture(label, engine):
    started = time.perf_counter()
    take = engine.start(**JOB)
    take.file()
    how = "compiled" if take.metrics().compiled else "uncompiled"
    print(f"{label}: {time.perf_counter() - started:.2f} s, {how}", flush=True)


def time_rehearsal(engine):
    chances = [time.perf_counter()]

    def is_wanted():
        chances.append(time.perf_counter())
        return False

    engine.engine.rehearse(is_wanted)
    longest = max(later - earlier for earlier, later in pairwise(chances))
    print(f"Compiling while idle: {chances[-1] - chances[0]:.0f} s. A job would wait {longest:.1f} s at most.")


def main():
    parser = command_line.parser(__doc__)
    parser.add_argument("name", choices=["sd15", "sdxl", "flux"])
    name = parser.parse_args().name
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "compiled")
        os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")
        with models.fresh_process() as builder:
            builder.submit(models.save, name, scratch / name, toy=False).result()
        engine = EngineHarness(scratch / name, scratch / "work", "auto", "cuda", dtype=models.dtype_of(name))
        time_picture("The first picture", engine)
        time_picture("The second", engine)
        time_rehearsal(engine)
        time_picture("The first after that", engine)
        time_picture("The next", engine)
        print(*engine.notes(), sep="\n")


if __name__ == "__main__":
    main()
