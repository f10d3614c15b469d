"""Plain diffusers, tuned diffusers and the farm, on one GPU. Real architectures, random weights.

./run python -m bench.speed sd15,sdxl,1.3b 5b flux 14b

Cases that are joined by commas compile at the same time, so they must fit the card together. Each is then timed alone.
"""

import argparse
import shutil
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from bench import models
from bench.speed.comparison import used_mb
from bench.speed.images import Flux, LargeMix, Mix
from bench.speed.videos import LargeWan, MiddleWan, SmallWan
from tests.support.harness import Servers

CASES = {"sd15": Mix, "sdxl": LargeMix, "1.3b": SmallWan, "5b": MiddleWan, "flux": Flux, "14b": LargeWan}


def prepare(case):
    case.build()
    with ThreadPoolExecutor(1 if isinstance(case, LargeWan) else 2) as pool:
        for warming in as_completed([pool.submit(case.warm_stock), pool.submit(case.warm_farm)]):
            if error := warming.exception():
                case.say(f"failed: {error!r}")
                raise error


def run(servers, shelf, names, toy, keep):
    """Returns how many failed. A failure doesn't keep the rest from being timed."""
    cases, failures = [CASES[name](servers, shelf, name, toy) for name in names], 0
    print(f"{used_mb()} MB of the GPU are in use", flush=True)
    with ThreadPoolExecutor() as pool:
        prepared = [pool.submit(prepare, case) for case in cases]
    for case, ready in zip(cases, prepared, strict=True):
        try:
            ready.result()
            case.measure()
        except Exception:  # noqa: BLE001
            failures += 1
            print(
                traceback.format_exc(),
                *(case.site.log(name)[-4000:] for name in case.site.programs),
                sep="\n",
                flush=True,
            )
        finally:
            case.close()
            if not keep:
                shutil.rmtree(case.folder, ignore_errors=True)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="+", help=", ".join(CASES))
    parser.add_argument("--toy", action="store_true", help="tiny models, to try the script out")
    parser.add_argument("--shelf", help="a folder that keeps the models, of up to 40 GB each, for other runs")
    args = parser.parse_args()
    print(f"torch {torch.__version__}", flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        models.shelf(args.shelf) as shelf,
        Servers(Path(scratch)) as servers,
    ):
        raise SystemExit(sum(run(servers, shelf, group.split(","), args.toy, args.shelf) for group in args.groups))


if __name__ == "__main__":
    main()
