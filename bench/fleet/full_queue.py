"""What being able to help costs two workers while their queue is full.

./run python -m bench.fleet.full_queue

The same workers render batches with `gpus: 1`, which rules helpers out, and without it, in the order A B B A.
FARM_SPLIT_SECONDS is 0, so every job that may asks for help. A batch is timed until its last job starts, since the
queue is not full after that.
"""

import statistics
import time

import psutil

from bench.command_line import read_options
from bench.fleet.side_by_side import side_by_side
from bench.timing import say

NAMES = ("worker-1", "worker-2")
REQUEST = {"prompt": "a red circle moving left", "num_frames": 5, "num_inference_steps": 8, "quality": "exact"}
CAPS = {"no helpers": {"gpus": 1}, "helpers": {}}
# Each worker's own rate, from its first job's start to its last one's.
JOBS_A_SECOND = """
SELECT sum(rate) AS rate FROM (
    SELECT (count(*) - 1) / nullif(extract(epoch FROM max(started_at) - min(started_at))::float, 0) AS rate
    FROM attempts GROUP BY worker) each_worker"""


def cpu_seconds(site):
    """Of the workers and their engines."""
    processes = [process for name in NAMES for process in (site.process(name), site.engine(name))]
    return sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in processes)


def render_batch(bench, request, jobs):
    """Returns its jobs a second, and its CPU-seconds a job."""
    bench.farm_jobs.clear()
    time.sleep(0.2)  # for the workers to be idle again
    before = cpu_seconds(bench.site)
    bench.site.client.submit_batch([request] * jobs)
    bench.farm_jobs.wait_for(jobs)
    [row] = bench.site.sql(JOBS_A_SECOND)
    return row["rate"], (cpu_seconds(bench.site) - before) / jobs


def main():
    options = read_options(__doc__, jobs=20, rounds=3)
    with side_by_side(split_seconds=0, OMP_NUM_THREADS=1, CUDA_VISIBLE_DEVICES="") as bench:
        bench.site.start(*NAMES)
        render_batch(bench, REQUEST, 8)  # so that no worker is cold
        rates = {name: [] for name in CAPS}
        costs = {name: [] for name in CAPS}
        for name in [*CAPS, *reversed(CAPS)] * options.rounds:
            rate, cost = render_batch(bench, REQUEST | CAPS[name], options.jobs)
            rates[name].append(rate)
            costs[name].append(cost)
        for name in CAPS:
            spread = f"{min(rates[name]):.2f} to {max(rates[name]):.2f}"
            cost = statistics.mean(costs[name])
            say(f"{name}: {statistics.mean(rates[name]):.3f} jobs/s ({spread}), {cost:.3f} CPU-seconds a job")
        say(f"with helpers: {statistics.mean(rates['helpers']) / statistics.mean(rates['no helpers']):.1%}")


if __name__ == "__main__":
    main()
