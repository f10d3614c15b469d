"""The farm on one GPU, through HTTP, Postgres, Celery, S3 and a webhook. Real architectures, random weights.

./run python -m bench.gpu render    Wan2.1-1.3B: kill -9; the journal's cost; a small GPU
./run python -m bench.gpu long      20 s from Wan2.2-5B, and how long the GPU waits for the farm
"""

import argparse
import gc
import io
import statistics
import tempfile
import time
import zipfile
from pathlib import Path

import httpx2
import numpy as np
import torch
from diffusers import WanPipeline
from PIL import Image

from bench import models
from bench.rig import Receiver, Servers, Site, until
from bench.speed.bout import utilisation
from farm.client.client import succeeded
from farm.models.presets import DEMO_FOLDER

PROMPT = "a red circle moving left"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORKERS = ["worker-1", "worker-2"]
SMALL_GPU = 18 * 2**30
STARTED = time.monotonic()


def say(text):
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", flush=True)


def timed(site, receiver, **request):
    """The job, and the seconds from submitting it until its webhook arrived."""
    receiver.posts.clear()
    started = time.time()
    job = succeeded(site.client.wait(site.client.submit(**request, webhook={"url": receiver.url})))
    return job, until(lambda: receiver.posts)[0][2] - started


def stock(folder, dtype):
    dtypes = {"default": dtype if DEVICE == "cuda" else torch.float32, "vae": torch.float32}
    pipeline = WanPipeline.from_pretrained(folder, dtype=dtypes).to(DEVICE)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def warm_two_workers(site, request, scratch):
    for name in WORKERS:  # each with a compiler cache of its own, as on two machines
        site.start(name, wait=False, preload="wan", max_batch=1, TORCHINDUCTOR_CACHE_DIR=scratch / name)
    site.wait_for(*WORKERS)
    for job in (warm := site.client.generate_batch([request] * 2)):
        say(f"warmed {succeeded(job).attempts[-1].worker}: {job.metrics}")
    if warm[0].outputs[0].sha256 != warm[1].outputs[0].sha256:
        raise SystemExit("The two workers render one request differently.")


def kill_and_resume(site, request, whole):
    job = site.client.submit(**request)
    step = site.reaches(job, 0.6, 300).progress.step
    killed = time.time()
    site.kill(site.holder(job))
    until(lambda: site.client.get(job).progress.step > step + 1)
    onward = time.time() - killed
    resumed = succeeded(site.client.wait(job))
    say(
        f"killed at step {step}: next attempt after {resumed.attempts[1].started_at.timestamp() - killed:.1f} s "
        f"(lease 15 s), two steps further after {onward:.1f} s; {resumed.metrics.replayed_calls} calls replayed, "
        f"{resumed.metrics.computed_calls} computed; same file: {resumed.outputs[0].sha256 == whole.outputs[0].sha256}"
    )


def on_a_small_gpu(site, request):
    """With most of the card's memory taken: is `exact` exact, and does a job that doesn't fit still finish?"""
    gc.collect()
    torch.cuda.empty_cache()
    site.start("worker-small", wait=False, compile="off")
    call = {"prompt": PROMPT, "width": 128, "height": 128, "num_frames": 17, "num_inference_steps": 12}
    call["guidance_scale"] = 3.0
    pipeline = stock(DEMO_FOLDER, torch.float32)
    wanted = pipeline(**call, generator=torch.Generator().manual_seed(1), output_type="pil")
    ballast = torch.empty(
        torch.cuda.mem_get_info()[0] - SMALL_GPU if DEVICE == "cuda" else 0, dtype=torch.uint8, device=DEVICE
    )
    job = site.client.generate(**call, model="demo", seed=1, quality="exact", format="frames")
    with zipfile.ZipFile(io.BytesIO(httpx2.get(job.outputs[0].url).content)) as archive:
        frames = [Image.open(archive.open(name)) for name in archive.namelist()]
    say(f"demo at exact equals plain diffusers: {np.array_equal(np.stack(frames), np.stack(wanted.frames[0]))}")
    job = site.client.wait(site.client.submit(**request))
    say(f"in {SMALL_GPU >> 30} GiB: {[attempt.outcome for attempt in job.attempts]}; {job.error or job.metrics}")
    del ballast


def render(site, receiver, scratch, toy):
    size = {"width": 96, "height": 64, "num_frames": 9} if toy else {"width": 832, "height": 480, "num_frames": 81}
    call = {"prompt": PROMPT, "num_inference_steps": 300 if toy else 50, **size}
    request = {"model": "wan", "seed": 1, **call}
    one_step = request | {"num_inference_steps": 1}
    site.add_model("wan", models.save("1.3b", scratch / "model", toy))
    warm_two_workers(site, one_step, scratch)

    whole, farm_seconds = timed(site, receiver, **request)
    say(f"farm: {farm_seconds:.2f} s; {whole.metrics}")
    kill_and_resume(site, request, whole)

    site.sql(
        """UPDATE models SET version = version + 1, card = jsonb_set(card::jsonb, '{abilities,resumes}', 'false')::json
           WHERE name = 'wan' RETURNING name"""
    )
    site.client.generate(**one_step)
    _, bare_seconds = timed(site, receiver, **request)
    say(f"farm with no journal: {bare_seconds:.2f} s; the journal costs {farm_seconds / bare_seconds - 1:.2%}")

    for worker in WORKERS:
        site.kill(worker)
    on_a_small_gpu(site, one_step)


def long(site, receiver, scratch, toy):
    request = {"model": "wan", "prompt": PROMPT, "seed": 1, **({"width": 64, "height": 64} if toy else {})}
    site.add_model("wan", models.save("5b", scratch / "model", toy))
    site.start("worker", preload="wan", max_batch=1)
    say("loaded")
    say(f"warmed: {site.client.generate(**request, num_inference_steps=1).metrics.stage_seconds}")

    with utilisation() as readings:
        jobs = [request | {"seconds": 20, "num_inference_steps": 4}, request]
        job, follower = site.client.submit_batch(jobs).jobs
        until(lambda: site.client.get(job).segments or site.client.get(job).done, 600, 0.2)
        first_segment = time.time()
        next_started = until(lambda: site.client.get(follower).started_at, 900, 0.2)
    site.client.cancel(follower)
    job = succeeded(site.client.wait(job))
    span = (next_started - job.started_at).total_seconds()
    working = sum(job.metrics.stage_seconds[stage] for stage in ("preparing", "denoising", "decoding"))
    say(f"{job.outputs[0].model_dump(include={'width', 'height', 'num_frames', 'seconds', 'bytes'})}; {job.metrics}")
    say(f"{span:.1f} s from its start to the next job's, of which {1 - working / span:.2%} outside pipeline calls")
    say(f"the driver reads {statistics.mean(readings):.1f}% busy")
    published = (job.finished_at - job.started_at).total_seconds()
    say(f"first segment after {first_segment - job.started_at.timestamp():.1f} s; published after {published:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["render", "long"])
    parser.add_argument("--toy", action="store_true", help="tiny models, to try the script out")
    args = parser.parse_args()
    say(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, torch {torch.__version__}")
    with (
        tempfile.TemporaryDirectory() as scratch,
        Servers(Path(scratch)) as servers,
        Site(servers) as site,
        Receiver() as receiver,
    ):
        site.start("api", "keeper")
        try:
            {"render": render, "long": long}[args.which](site, receiver, Path(scratch), args.toy)
        except BaseException:
            print(*(site.log(name)[-3000:] for name in site.programs), sep="\n")
            raise


if __name__ == "__main__":
    main()
