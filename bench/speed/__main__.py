"""Plain diffusers, tuned diffusers and the farm, on one GPU. Real architectures, random weights.

./run python -m bench.speed sd15,sdxl,1.3b 5b flux 14b

Cases that are joined by commas compile at the same time, so they must fit the card together. Each is then timed alone.
Without --whole, work that only repeats is timed in part and scaled up: a long job's steps, and a baseline's queue.
"""

import os
import shutil
import subprocess
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench import command_line, models
from bench.speed import nvidia_smi
from bench.speed.images import Flux, Sd15Queue, SdxlQueue
from bench.speed.videos import LargeWan, MiddleWan, SmallWan
from tests.support.harness import Servers

CASES = {"sd15": Sd15Queue, "sdxl": SdxlQueue, "1.3b": SmallWan, "5b": MiddleWan, "flux": Flux, "14b": LargeWan}


def run_group(cases, before_timing, *, keep_models):
    """Prepare the cases together, and time each alone. Returns how many failed; the rest are still timed."""
    print(f"{nvidia_smi.used_mb()} MB of the GPU are in use", flush=True)
    with ThreadPoolExecutor() as pool:
        preparations = [pool.submit(case.prepare) for case in cases]
    if before_timing:
        subprocess.run(before_timing, shell=True, check=True)
    failures = 0
    for case, preparation in zip(cases, preparations, strict=True):
        try:
            preparation.result()
            case.measure()
        except Exception:  # noqa: BLE001 - the task boundary
            failures += 1
            logs = [case.site.log(name)[-4000:] for name in case.site.programs]
            print(traceback.format_exc(), *logs, sep="\n", flush=True)
        finally:
            case.close()
            if not keep_models:
                shutil.rmtree(case.folder, ignore_errors=True)
    return failures


def main():
    parser = command_line.parser(__doc__)
    parser.add_argument("groups", nargs="+", help=", ".join(CASES))
    parser.add_argument("--toy", action="store_true", help="tiny models, to try the script out")
    parser.add_argument("--whole", action="store_true", help="time every step and job, and the 5b's faults")
    parser.add_argument("--models-folder", help="keeps the models, of up to 40 GB each, and their compiled code")
    parser.add_argument("--before-timing", help="a shell command, such as one that waits until the GPU is free")
    options = parser.parse_args()
    print(f"torch {torch.__version__}", flush=True)
    failures = 0
    with (
        tempfile.TemporaryDirectory() as scratch,
        models.models_folder(options.models_folder) as folder,
        Servers(Path(scratch)) as servers,
    ):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")  # for both sides' processes
        for group in options.groups:
            cases = [
                CASES[name](servers, folder, name, toy=options.toy, whole=options.whole) for name in group.split(",")
            ]
            failures += run_group(cases, options.before_timing, keep_models=bool(options.models_folder))
    raise SystemExit(failures)


if __name__ == "__main__":
    main()
