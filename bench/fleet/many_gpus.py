"""One job on one worker and on several, through a real farm: by parts, by guidance and by sequence.

./run python -m bench.fleet.many_gpus                            # two CPU workers of one thread each
./run python -m bench.fleet.many_gpus --model 1.3b --workers 8   # a worker on each of eight GPUs

The same workers render each job with `gpus: 1` and with more. A time runs from submission to result. `--model` is
small, 1.3b, 5b or 14b: a Wan with random weights. `--only` takes the names of cases, with commas.
The small model has `--layers` layers. It returns latents: on a CPU, even a toy VAE takes far more of a job than a
real one does on a GPU.
"""

import statistics
import sys
import time
from typing import NamedTuple

import diffusers
import torch

from bench import models
from bench.command_line import read_options
from bench.fleet.side_by_side import side_by_side
from bench.timing import say, seconds_of
from farm.cli.local.children import Program

PROMPT = "a red circle moving left"
ONE_THREAD = {"OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
SMALL_TRANSFORMER = {"num_attention_heads": 4, "attention_head_dim": 64, "ffn_dim": 1024}
SIZES = {
    "small": {"width": 448, "height": 384, "num_frames": 9, "num_inference_steps": 50, "format": "latents"},
    "1.3b": {"width": 832, "height": 480, "num_frames": 81, "num_inference_steps": 50},
    "5b": {"width": 1280, "height": 704, "num_frames": 81, "num_inference_steps": 50},
    "14b": {"width": 832, "height": 480, "num_frames": 81, "num_inference_steps": 40},
}
WARMING_STEPS = 4
"""Of an untimed job on the small model. A large one renders a whole job first, for its helpers to compile in."""


class Case(NamedTuple):
    request: dict
    most_gpus: int | None = None
    """More would go unused, or would measure another split."""


CASES = {
    "parts": Case({"quality": "exact", "n": 4, "guidance_scale": 1, "num_inference_steps": 20}, most_gpus=4),
    "guidance": Case({"quality": "exact"}, most_gpus=2),
    "sequence": Case({"quality": "lossless", "guidance_scale": 1}),
    "both": Case({"quality": "lossless"}),
}


def save_small(folder, layers):
    """A call of its 2,016 tokens takes one core about 0.11 s a layer."""
    torch.manual_seed(0)
    pipeline = models.wan("1.3b", toy=True)
    sizes = models.TOY_WAN_TRANSFORMER | SMALL_TRANSFORMER | {"num_layers": layers}
    pipeline.transformer = diffusers.WanTransformer3DModel(**sizes)
    pipeline.save_pretrained(folder)


def start_workers(bench, model, count, layers):
    site = bench.site
    names = [f"worker-{number}" for number in range(count)]
    environment = site.environment(**ONE_THREAD) if model == "small" else site.environment()
    for gpu, name in enumerate(names):
        site.launch(Program(name, [sys.executable, "-m", "farm_worker", str(gpu)], options={"env": environment}))
    if model == "small":
        save_small(bench.scratch / model, layers)
    else:
        with models.fresh_process() as builder:
            builder.submit(models.save, model, bench.scratch / model, toy=False).result()
    site.add_model(model, bench.scratch / model)
    site.wait_for(*names)
    for name in names:
        bench.command(name, "preload", model=model)


def time_job(site, request, rounds):
    """The median seconds from submission to result, and the last job."""
    seconds = []
    for _ in range(rounds):
        time.sleep(0.3)  # for the workers to be idle again
        started = time.monotonic()
        job = site.client.generate(**request)
        seconds.append(time.monotonic() - started)
    return statistics.median(seconds), job


def measure(site, name, request, gpu_counts, rounds):
    alone_seconds, alone = time_job(site, request | {"gpus": 1}, rounds)
    call_seconds = alone.metrics.stage_seconds["denoising"] / alone.metrics.computed_calls
    say(f"{name}, on one: {alone_seconds:.2f} s, in {alone.metrics.computed_calls} calls of {call_seconds:.2f} s")
    for gpus in gpu_counts:
        seconds, job = time_job(site, request | {"gpus": gpus}, rounds)
        is_same = [output.sha256 for output in job.outputs] == [output.sha256 for output in alone.outputs]
        say(
            f"{name}, on {gpus}: {seconds:.2f} s, {alone_seconds / seconds:.2f}x as fast; "
            f"max_gpus {job.metrics.max_gpus}; {job.gpu_seconds / alone.gpu_seconds:.2f}x the GPU-seconds; "
            f"{'bit-identical' if is_same else 'not bit-identical'}"
        )


def measure_ceiling(site, request, workers):
    """Workers that share a machine's caches, memory or power slow each other, whatever they run."""
    request = request | {"gpus": 1}
    one = seconds_of(site.client.generate_batch, [request])
    each = seconds_of(site.client.generate_batch, [request] * workers)
    say(f"this machine: {workers} workers render separate jobs {workers * one / each:.2f}x as fast as one")


def main():
    options = read_options(__doc__, model="small", workers=2, layers=2, rounds=3, only="")
    usual = {"model": options.model, "prompt": PROMPT, "seed": 1} | SIZES[options.model]
    by_default = [name for name in CASES if name != "both" or options.model != "small"]
    with side_by_side() as bench:
        site = bench.site
        start_workers(bench, options.model, options.workers, options.layers)
        for name in options.only.split(",") if options.only else by_default:
            case = CASES[name]
            request = usual | case.request
            most = min(options.workers, case.most_gpus or options.workers)
            gpu_counts = [gpus for gpus in (2, 4, 8, 16) if gpus <= most]
            warming = request if options.model != "small" else request | {"num_inference_steps": WARMING_STEPS}
            site.client.generate(**warming)
            measure(site, name, request, gpu_counts, options.rounds)
        measure_ceiling(site, usual | {"quality": "exact", "num_inference_steps": 2 * WARMING_STEPS}, options.workers)


if __name__ == "__main__":
    main()
