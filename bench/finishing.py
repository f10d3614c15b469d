"""A worker's memory and time while it smooths and upscales a short video and a long one.

./run python -m bench.finishing [--minutes 1 10] [--upscaler FILE.safetensors]
"""

import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil

from bench import command_line
from bench.advert.materials import train_upscaler
from tests.support import clips
from tests.support.harness import Servers, Site
from tests.support.media import write_video

SOURCE_FPS = 8
SIDE = 64
SAMPLE_SECONDS = 0.2


def held_out_errors(site, truth):
    """The mean error in levels of `smooth` on every second frame, and that of repeating the one before."""
    with tempfile.NamedTemporaryFile() as file:
        write_video(file.name, truth[::2], "matroska", "ffv1", rate=SOURCE_FPS // 2, side=truth.shape[1])
        job = site.client.generate(model="smooth", inputs={"video": Path(file.name)}, format="frames")
    frames = clips.frames_of(job).astype(int)
    held_out = truth[1::2]
    return np.abs(frames[1:-1:2] - held_out).mean(), np.abs(frames[:-2:2] - held_out).mean()


def worker_megabytes(site):
    """Of the supervisor, the engine and the decoders. Pages that they share count once."""
    used = Counter()
    for process in [site.process("worker"), *site.process("worker").children(recursive=True)]:
        with suppress(psutil.Error):
            role = next((role for role in ("engine", "decoders") if role in " ".join(process.cmdline())), "supervisor")
            used[role] += process.memory_full_info().pss / 2**20
    return used


def finish(site, path):
    """Returns the memory at its peak, and the last job."""
    stages = [
        {"name": "smoothed", "model": "smooth", "inputs": {"video": path}},
        {"model": "upscaler", "inputs": {"video": "@smoothed"}},
    ]
    job = site.client.submit_batch(stages).jobs[-1]
    peak = Counter()
    while not (job := site.client.get(job)).done:
        peak = max(peak, worker_megabytes(site), key=Counter.total)
        time.sleep(SAMPLE_SECONDS)
    assert job.status == "succeeded", job.error
    return peak, job


def main():
    parser = command_line.parser(__doc__)
    parser.add_argument("--minutes", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--upscaler", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Servers(Path(folder)) as servers, Site(servers) as site:
        site.start("worker", "api", "keeper", OMP_NUM_THREADS=1)
        upscaler = options.upscaler or Path(folder) / "twice.safetensors"
        if not options.upscaler:
            train_upscaler(upscaler)
        site.add_model("upscaler", upscaler.absolute())
        truth = clips.frames_of(site.client.generate("a red circle moving left", seed=1, format="frames"))
        print("Error on held-out frames: smooth {:.2f}, repeating {:.2f}".format(*held_out_errors(site, truth)))
        small = np.ascontiguousarray(truth[:, :: clips.DEMO_SIDE // SIDE, :: clips.DEMO_SIDE // SIDE])
        for minutes in options.minutes:
            path = Path(folder) / "source.mp4"
            frames = islice(cycle([*small, *small[-2:0:-1]]), round(minutes * 60 * SOURCE_FPS))
            write_video(path, frames, rate=SOURCE_FPS)
            began = time.monotonic()
            peak, job = finish(site, path)
            (output,) = job.outputs
            made = f"{output.num_frames} frames of {output.width}x{output.height}"
            each = ", ".join(f"{role} {megabytes:.0f}" for role, megabytes in peak.items())
            memory = f"at most {peak.total():.0f} MiB ({each})"
            print(f"{minutes:g} min: {made} in {time.monotonic() - began:.0f} s, {memory}", flush=True)


if __name__ == "__main__":
    main()
