"""One job of several outputs on one CPU worker and on two, each of one thread; and what parts cost a full queue.

./run python -m bench.fleet.parts
"""

import statistics
import time

from bench.command_line import read_options
from bench.fleet.side_by_side import side_by_side
from bench.timing import say

PROMPT = "a red circle moving left"
ONE_THREAD = {"OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}


def add_worker(site, name):
    site.start(name, **ONE_THREAD)
    site.client.generate_batch([{"prompt": PROMPT, "quality": "exact"}] * 4)  # so that no worker is cold


def time_job(site, request, rounds):
    """The median seconds from submission to result, and the last job."""
    seconds = []
    for _ in range(rounds):
        time.sleep(0.5)  # for the workers to be idle again
        started = time.monotonic()
        job = site.client.generate(**request)
        seconds.append(time.monotonic() - started)
    return statistics.median(seconds), job


def outputs_a_second(bench, request, jobs):
    bench.farm_jobs.clear()
    bench.site.client.submit_batch([request] * jobs)
    return bench.farm_jobs.wait_for(jobs).per_second * request["n"]


def main():
    options = read_options(__doc__, n=4, steps=48, rounds=3, queued_jobs=4)
    request = {"prompt": PROMPT, "n": options.n, "num_inference_steps": options.steps, "seed": 1, "quality": "exact"}
    with side_by_side() as bench:
        site = bench.site
        add_worker(site, "worker-1")
        alone_seconds, alone = time_job(site, request | {"gpus": 1}, options.rounds)
        say(f"one worker, as one part: {alone_seconds:.2f} s")

        whole = outputs_a_second(bench, request | {"gpus": 1}, options.queued_jobs)
        split = outputs_a_second(bench, request, options.queued_jobs)
        say(f"a full queue: {whole:.3f} outputs/s as whole jobs, and {split:.3f} in parts: {split / whole:.1%}")

        add_worker(site, "worker-2")
        shared_seconds, shared = time_job(site, request, options.rounds)
        same = [output.sha256 for output in shared.outputs] == [output.sha256 for output in alone.outputs]
        say(
            f"two workers: {shared_seconds:.2f} s, {alone_seconds / shared_seconds:.2f}x as fast; "
            f"max_gpus {shared.metrics.max_gpus}; the outputs are {'the same' if same else 'DIFFERENT'}"
        )


if __name__ == "__main__":
    main()
