"""What verifying finds on real architectures with random weights, and what it adds to a model's first job.

./run python -m bench.speed.verifying 1.3b flux sdxl

The engine runs in this process. Compiling is the same with or without verifying, so it is not counted as a cost.
"""

import tempfile
import time
from pathlib import Path

import torch

from bench import command_line, models
from farm.spec.verdicts import percent
from farm_worker.calls.device import synchronize
from farm_worker.speed.verifying.trials import Trials
from tests.support import planted
from tests.support.engine_harness import EngineHarness

TOY_JOB = {"width": 64, "height": 64, "num_inference_steps": 3}


class TimedRuns:
    """Times each run that the verifier makes."""

    def __init__(self, device):
        self.stock = []
        self.quick = []
        run = Trials._run

        def timed(trials, recipe, arguments):
            synchronize(device)
            started = time.perf_counter()
            output = run(trials, recipe, arguments)
            synchronize(device)
            seconds = self.stock if recipe is trials._stock else self.quick
            seconds.append(time.perf_counter() - started)
            return output

        Trials._run = timed

    def clear(self):
        self.stock.clear()
        self.quick.clear()


def job_seconds(engine, job):
    take = engine.start(**job)
    started = time.perf_counter()
    while take.start.attempt_id in engine.engine.jobs:
        engine.engine.turn()
    seconds = time.perf_counter() - started
    if error := take.finish():
        raise error
    return seconds


def measure(name, engine, job, runs):
    """The first job gives the stock runs' cost, which includes planning their kernels. A repeat gives the others'."""
    earlier_verdicts = len(planted.verdicts(engine))
    runs.clear()
    first = job_seconds(engine, job)
    stock_seconds = sum(runs.stock)
    verdicts = {verdict.part: verdict for verdict in planted.verdicts(engine)[earlier_verdicts:]}

    runs.clear()
    later = job_seconds(engine, job | {"seed": 2})
    later_runs = len(runs.stock) + len(runs.quick)

    engine.model.verifier._verdicts.clear()
    runs.clear()
    job_seconds(engine, job | {"num_inference_steps": 3})
    cost = stock_seconds + sum(runs.quick)

    print(f"{name}, {job['quality']}: first job {first:.1f} s, later job {later:.2f} s, with {later_runs} trials")
    print(f"  verifying took {cost:.2f} s: {cost / (first - cost):.1%} more on the first job")
    for part, verdict in verdicts.items():
        for check in verdict.checks:
            print(f"  {part}, {check.title}: {percent(check.error)} of {percent(check.tolerance)}. {check.outcome}")
    print(*engine.notes(), sep="\n", flush=True)


def main():
    parser = command_line.parser(__doc__)
    parser.add_argument("names", nargs="+", choices=["1.3b", "5b", "14b", "flux", "sd15", "sdxl"])
    parser.add_argument("--qualities", nargs="+", default=["lossless", "fast"])
    parser.add_argument("--steps", type=int, help="in place of the model's default")
    parser.add_argument("--toy", action="store_true", help="tiny models, to try the script out")
    parser.add_argument("--models-folder", help="keeps the models, of up to 40 GB each")
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    job = {"prompt": "a red circle"} | (TOY_JOB if options.toy else {})
    if options.steps:
        job["num_inference_steps"] = options.steps
    runs = TimedRuns(device)
    with tempfile.TemporaryDirectory() as scratch, models.models_folder(options.models_folder) as folder:
        for name in options.names:
            with models.fresh_process() as builder:
                builder.submit(models.save, name, folder / name, options.toy).result()
            work = Path(scratch) / name
            engine = EngineHarness(folder / name, work, compile="on", device=device.type, dtype=models.dtype_of(name))
            for quality in options.qualities:
                measure(name, engine, job | {"quality": quality}, runs)
            engine.engine.models.drop("model")


if __name__ == "__main__":
    main()
