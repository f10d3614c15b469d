"""A 60-second advert on `demo`: drawn, smoothed and upscaled by one command, on CPU workers of one thread each.

./run python -m bench.advert [--keep FOLDER]   checks the film, and changes its fifth shot
./run python -m bench.advert --scaling         times one worker against two
./run python -m bench.advert --kills           kills a worker in each stage

--length 0.5 halves every shot.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.advert import materials, screening
from bench.advert.materials import CHANGED_SHOT, SHOTS
from bench.command_line import read_options
from bench.timing import job_seconds, say
from tests.support.harness import Servers, Site, until

ONE_THREAD = {"OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
WORKERS = ("worker-1", "worker-2")
DEMO_FPS = 8


def farm_render(site, folder, *arguments):
    """Run the command on the storyboard. Returns its stages."""
    command = [sys.executable, "-m", "farm", "render", "story.yaml", "--json", *arguments]
    done = subprocess.run(command, cwd=folder, env=site.environment(), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return site.client.get_batch(json.loads(done.stdout)["batch"]).jobs


def timed_render(site, folder, title, *arguments):
    started = time.monotonic()
    stages = farm_render(site, folder, *arguments)
    seconds = time.monotonic() - started
    say(f"{title}: {seconds:.1f} s")
    for job in stages:
        spent = ", ".join(f"{stage} {spent:.1f}" for stage, spent in job.metrics.stage_seconds.items())
        say(f"    {job.model}: {job_seconds(job):.1f} s on {job.metrics.max_gpus} ({spent})")
    return seconds, stages


def check_and_change(site, folder, shots, steps):
    _, stages = timed_render(site, folder, "the advert", "-o", "film.mp4")
    (output,) = stages[-1].outputs
    say(f"{output.seconds:g} s, {output.width}x{output.height} at {output.fps:g} fps")
    film = screening.frames_by_shot(folder / "film.mp4", shots)
    screening.write_contact_sheet(folder / "sheet.png", film)
    for error, nearest_other in screening.key_frame_errors(film, shots):
        say(f"a key frame is {error:.2f} levels from its picture; the nearer of its neighbours, {nearest_other:.2f}")
    say(f"before a cut, the last drawn frame is held within {screening.blending_at_cuts(film):.2f} levels")
    say(f"the last click is {1000 * screening.click_error_seconds(folder / 'film.mp4', shots):+.2f} ms from its time")

    changed = list(shots)
    changed[CHANGED_SHOT] = replace(shots[CHANGED_SHOT], colour="green", seconds=shots[CHANGED_SHOT].seconds - 1)
    materials.write_storyboard(folder, changed, steps)
    _, stages = timed_render(site, folder, "shot 5 changed and shortened", "--reuse", stages[-1].id, "-o", "new.mp4")
    for job in stages:
        say(f"{job.model} rendered {job.segments - job.metrics.reused_windows} of {job.segments} windows")
    new_film = screening.frames_by_shot(folder / "new.mp4", changed)
    same = [number for number, pair in enumerate(zip(film, new_film, strict=True), 1) if np.array_equal(*pair)]
    say(f"shots whose frames are identical in the two films: {same}")
    say(f"the last click is {1000 * screening.click_error_seconds(folder / 'new.mp4', changed):+.2f} ms from its time")


def compare_workers(site, folder):
    warm_up(site)
    two_seconds, shared = timed_render(site, folder, "two workers", "-o", "two.mp4")
    site.kill(WORKERS[1])
    site.sql("DELETE FROM workers WHERE id LIKE %(id)s RETURNING id", id=f"%-{site.process(WORKERS[1]).pid}-%")
    one_seconds, alone = timed_render(site, folder, "one worker", "-o", "one.mp4")
    same = shared[-1].outputs[0].sha256 == alone[-1].outputs[0].sha256
    say(f"two take {two_seconds / one_seconds:.3f} of that; the films are {'the same' if same else 'DIFFERENT'}")
    confine_to_one_core(site.process(WORKERS[0]))
    confined_seconds, _ = timed_render(site, folder, "one worker, confined to one core", "-o", "one.mp4")
    say(f"two take {two_seconds / confined_seconds:.3f} of that")


def confine_to_one_core(worker):
    """Otherwise a lone worker encodes and decodes on a second core, which two have no counterpart of on two cores."""
    core = min(os.sched_getaffinity(0))
    for process in [worker, *worker.children(recursive=True)]:
        for thread in process.threads():
            os.sched_setaffinity(thread.id, {core})


def warm_up(site):
    """Have every worker load every model, so that neither side pays for that."""
    for name in WORKERS:
        for model in ("twice", "smooth", "demo"):
            route = f"/v1/workers/{site.worker(name)['id']}/preload"
            command = site.http.post(route, json={"model": model}, headers={"Prefer": "wait=60"}).json()
            assert command["status"] == "done", command
    site.client.generate(prompt="red", n=len(WORKERS), num_inference_steps=2, quality="exact")


def stored_windows(site, job):
    statement = "SELECT key FROM artifacts WHERE job_id = %(id)s AND role IN ('stream', 'unlisted')"
    return {row["key"] for row in site.sql(statement, id=job.id)}


def kill_in_each_stage(site, folder):
    _, undisturbed = timed_render(site, folder, "undisturbed", "-o", "film.mp4")
    for job in farm_render(site, folder, "--no-wait"):
        until(lambda job=job: len(stored_windows(site, job)) >= 3, seconds=600, every=0.02)
        victim = site.holder(job)
        site.kill(victim)
        kept = stored_windows(site, job)
        site.start(victim, wait=False, **ONE_THREAD)
        done = site.client.wait(job)
        outcomes = [attempt.outcome for attempt in done.attempts]
        lost = kept - stored_windows(site, job)
        say(f"{job.model}: killed with {len(kept)} windows stored, of which {len(lost)} were redone; {outcomes}")
    same = done.outputs[0].sha256 == undisturbed[-1].outputs[0].sha256
    say(f"the films are {'the same' if same else 'DIFFERENT'}")


def main():
    options = read_options(__doc__, scaling=False, kills=False, steps=12, length=1.0, keep="")
    shots = [replace(shot, seconds=round(shot.seconds * options.length * DEMO_FPS) / DEMO_FPS) for shot in SHOTS]
    settings = {"lease_seconds": 5} if options.kills else {}
    with tempfile.TemporaryDirectory() as scratch, Servers(Path(scratch)) as servers, Site(servers, **settings) as site:
        folder = Path(options.keep or scratch).absolute()
        folder.mkdir(exist_ok=True)
        site.start(*WORKERS, "api", "keeper", wait=False, **ONE_THREAD)
        materials.write_storyboard(folder, shots, options.steps)
        materials.train_upscaler(folder / "twice.safetensors")
        site.wait_for(*WORKERS, "api", "keeper")
        site.client.upload_model("twice", folder / "twice.safetensors")
        if options.scaling:
            compare_workers(site, folder)
        elif options.kills:
            kill_in_each_stage(site, folder)
        else:
            check_and_change(site, folder, shots, options.steps)


if __name__ == "__main__":
    main()
