"""The demo model on a CPU, through the whole farm.

./run python -m bench.cpu first-clip    `farm render` from a stopped farm and on a running one
./run python -m bench.cpu length        time, memory and first segment, at one minute and at ten
./run python -m bench.cpu eight         eight jobs through the farm, and in a plain diffusers loop
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import command_line
from bench.timing import sample, seconds_of
from farm.cli.local.identity import free_port
from farm.models import presets
from tests.support.harness import Receiver, Servers, Site, until

FARM = [sys.executable, "-m", "farm"]
PROMPT = "a red circle moving left"
ROUNDS = 8


def summary(action, times):
    seconds = sample(lambda: seconds_of(action), times)
    return f"median {statistics.median(seconds):.4g} s, longest {max(seconds):.4g} s of {times}"


def first_clip(scratch):
    env = os.environ | {"FARM_DIR": str(scratch)}
    env.pop("FARM_URL", None)

    def render():
        command = [*FARM, "render", PROMPT, "-o", scratch / "out.mp4"]
        subprocess.run(command, env=env, check=True, capture_output=True)

    print("from a stopped farm:", summary(render, times=3))
    with subprocess.Popen([*FARM, "up", "--port", str(free_port())], env=env, stdout=subprocess.PIPE) as farm:
        farm.stdout.readline()
        print("on a running farm:", summary(render, times=5))
        farm.terminate()


def length(scratch):
    with Servers(scratch) as servers, Site(servers) as site:
        site.start("api", "keeper")
        for duration in (60, 600):
            render_long_video(site, duration)


def render_long_video(site, duration):
    """On a new worker, so that its peak memory is this video's."""
    worker = f"worker-{duration}"
    site.start(worker)
    site.client.generate(PROMPT)  # loads the model
    one_window = site.client.generate(PROMPT)
    with Receiver() as receiver:
        webhook = {"url": receiver.url, "events": ["job.segment"]}
        job = site.client.submit(PROMPT, seconds=duration, webhook=webhook)
        _, _, first_segment_at = until(lambda: receiver.posts)[0]
        job = site.client.wait(job)
    print(
        f"{duration} s: {job.outputs[0].num_frames} frames in {seconds_since_submission(job):.1f} s; "
        f"first segment after {first_segment_at - job.created_at.timestamp():.2f} s "
        f"(one window alone: {seconds_since_submission(one_window):.2f} s); "
        f"peak MB: supervisor {peak_mb(site.process(worker))}, engine {peak_mb(site.engine(worker))}"
    )
    site.kill(worker)


def seconds_since_submission(job):
    return (job.finished_at - job.created_at).total_seconds()


def peak_mb(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    status = dict(line.split(":", 1) for line in lines)
    return int(status["VmHWM"].split()[0]) // 1024


def eight(scratch):
    """Both sides end with stored MP4s. They take turns, so that other load on the machine falls on both."""
    render_plainly = plain_renderer(scratch)
    with Servers(scratch) as servers, Site(servers) as site:
        site.start("worker", "api", "keeper")
        for count in (8, 1):
            plain_seconds = []
            farm_seconds = []
            for round_number in range(ROUNDS):
                jobs = jobs_with_new_prompts(count, first=8 * round_number + count)
                plain_seconds.append(seconds_of(render_plainly, jobs))
                farm_seconds.append(seconds_of(site.client.generate_batch, jobs))
            plain = statistics.median(plain_seconds[1:])  # the first round warms up
            farm = statistics.median(farm_seconds[1:])
            print(f"{count} at once: plain {plain:.2f} s, the farm {farm:.2f} s: {plain / farm:.2f}x")


def jobs_with_new_prompts(count, first):
    """The prompts differ, so that the farm can't reuse an encoding."""
    return [{"prompt": PROMPT + " moving" * (first + seed), "seed": seed} for seed in range(count)]


def plain_renderer(scratch):
    import torch
    from diffusers import WanPipeline
    from diffusers.utils.export_utils import encode_video

    pipeline = WanPipeline.from_pretrained(presets.DEMO_FOLDER)
    pipeline.set_progress_bar_config(disable=True)
    defaults = json.loads((presets.DEMO_FOLDER / "farm.json").read_text())["defaults"]

    def render(jobs):
        for job in jobs:
            generator = torch.Generator().manual_seed(job["seed"])
            frames = pipeline(job["prompt"], **defaults, generator=generator).frames[0]
            encode_video(frames, fps=8, output_path=str(scratch / "plain.mp4"))

    return render


def main():
    benchmarks = {"first-clip": first_clip, "length": length, "eight": eight}
    parser = command_line.parser(__doc__)
    parser.add_argument("which", choices=benchmarks)
    benchmark = benchmarks[parser.parse_args().which]
    with tempfile.TemporaryDirectory() as scratch:
        benchmark(Path(scratch))


if __name__ == "__main__":
    main()
