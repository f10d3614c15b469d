"""What rendering a job's outputs as parts costs one CPU worker whose queue is full.

./run python -m bench.fleet.parts
"""

from bench.command_line import read_options
from bench.fleet.side_by_side import side_by_side
from bench.timing import say

PROMPT = "a red circle moving left"


def outputs_a_second(bench, request, jobs):
    bench.farm_jobs.clear()
    bench.site.client.submit_batch([request] * jobs)
    return bench.farm_jobs.wait_for(jobs).per_second * request["n"]


def main():
    options = read_options(__doc__, n=4, steps=48, jobs=4)
    request = {"prompt": PROMPT, "n": options.n, "num_inference_steps": options.steps, "seed": 1, "quality": "exact"}
    with side_by_side(OMP_NUM_THREADS=1, CUDA_VISIBLE_DEVICES="") as bench:
        bench.site.start("worker")
        bench.site.client.generate_batch([{"prompt": PROMPT, "quality": "exact"}] * 4)  # so that it isn't cold
        whole = outputs_a_second(bench, request | {"gpus": 1}, options.jobs)
        split = outputs_a_second(bench, request, options.jobs)
        say(f"a full queue: {whole:.3f} outputs/s as whole jobs, and {split:.3f} in parts: {split / whole:.1%}")


if __name__ == "__main__":
    main()
