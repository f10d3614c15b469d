"""The demo model on a CPU, through the whole farm.

./run python -m bench.cpu first-clip    `farm render` from a stopped farm and on a running one
./run python -m bench.cpu length        time, memory and first segment, at one minute and at ten
./run python -m bench.cpu eight         eight jobs through the farm, and in a plain diffusers loop
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from farm.cli.local.identity import free_port
from farm.models import presets
from tests.support.harness import Receiver, Servers, Site, until

FARM = [sys.executable, "-m", "farm"]
PROMPT = "a red circle moving left"


def seconds(action, times):
    spans = []
    for _ in range(times):
        started = time.perf_counter()
        action()
        spans.append(time.perf_counter() - started)
    return f"median {statistics.median(spans):.4g} s, longest {max(spans):.4g} s of {times}"


def first_clip(scratch):
    env = {name: value for name, value in os.environ.items() if name != "FARM_URL"} | {"FARM_DIR": str(scratch)}

    def render():
        subprocess.run([*FARM, "render", PROMPT, "-o", scratch / "out.mp4"], env=env, check=True, capture_output=True)

    print("from a stopped farm:", seconds(render, 3))
    with subprocess.Popen([*FARM, "up", "--port", str(free_port())], env=env, stdout=subprocess.PIPE) as farm:
        farm.stdout.readline()
        print("on a running farm:", seconds(render, 5))
        farm.terminate()


def length(scratch):
    with Servers(scratch) as servers, Site(servers) as site, Receiver() as receiver:
        site.start("api", "keeper")
        for duration in (60, 600):
            site.start(name := f"worker-{duration}")
            window = [site.client.generate(PROMPT) for _ in range(2)][-1]
            receiver.posts.clear()
            job = site.client.submit(PROMPT, seconds=duration, webhook={"url": receiver.url, "events": ["job.segment"]})
            first_segment = until(lambda: receiver.posts)[0][2] - job.created_at.timestamp()
            job = site.client.wait(job)
            spent, one = ((done.finished_at - done.created_at).total_seconds() for done in (job, window))
            peaks = [peak_mb(process) for process in (site.process(name), site.engine(name))]
            print(
                f"{duration} s: {job.outputs[0].num_frames} frames in {spent:.1f} s; first segment after "
                f"{first_segment:.2f} s (one window alone: {one:.2f} s); "
                f"peak MB: supervisor {peaks[0]}, engine {peaks[1]}"
            )
            site.kill(name)


def eight(scratch):
    """Both end with stored MP4s. They take turns, so that the machine's moods fall on both."""
    import torch
    from diffusers import WanPipeline
    from diffusers.utils.export_utils import encode_video

    pipeline = WanPipeline.from_pretrained(presets.DEMO_FOLDER)
    pipeline.set_progress_bar_config(disable=True)
    call = json.loads((presets.DEMO_FOLDER / "farm.json").read_text())["defaults"]

    def plain(jobs):
        for job in jobs:
            frames = pipeline(job["prompt"], **call, generator=torch.Generator().manual_seed(job["seed"])).frames[0]
            encode_video(frames, fps=8, output_path=str(scratch / "plain.mp4"))

    with Servers(scratch) as servers, Site(servers) as site:
        site.start("worker", "api", "keeper")
        for count in (8, 1):
            spans = {plain: [], site.client.generate_batch: []}
            for turn in range(8):
                jobs = [{"prompt": PROMPT + " moving" * (8 * turn + i + count), "seed": i} for i in range(count)]
                for render, taken in spans.items():
                    started = time.perf_counter()
                    render(jobs)
                    taken.append(time.perf_counter() - started)
            stock, farm = (statistics.median(taken[1:]) for taken in spans.values())
            print(f"{count} at once: plain {stock:.2f} s, the farm {farm:.2f} s: {stock / farm:.2f}x")


def peak_mb(process):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) // 1024


def main():
    benches = {"first-clip": first_clip, "length": length, "eight": eight}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=benches)
    bench = benches[parser.parse_args().which]
    with tempfile.TemporaryDirectory() as scratch:
        bench(Path(scratch))


if __name__ == "__main__":
    main()
