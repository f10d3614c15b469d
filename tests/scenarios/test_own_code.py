"""The example's runner, installed as its page says, on a whole farm."""

import os
import subprocess
import sys

import numpy as np

from tests.support import clips, example_package
from tests.support.command import run

STEPS = 1000


def test_a_job_that_waits_for_another_s_cache_resumes_bit_for_bit_after_a_kill(site, tmp_path):
    path = os.pathsep.join([str(example_package.install(tmp_path)), site.environment()["PYTHONPATH"]])
    site.start(
        "worker-1", "worker-2", "api", "keeper", wait=False, PYTHONPATH=path, lease_seconds=3, journal_seconds=0.05
    )
    weights = tmp_path / "painter.safetensors"
    subprocess.run([sys.executable, "-m", "kv_painter.train", weights, "0"], env={"PYTHONPATH": path}, check=True)
    site.wait_for("worker-1", "worker-2", "api", "keeper")
    run(site, "models", "add", "painter", weights, "--upload", "--set", "runner=kv-painter")

    reading = site.client.submit("red circle", model="painter", format="latents")
    request = {"model": "painter", "num_inference_steps": STEPS, "seed": 1, "quality": "exact"}
    job = site.client.submit(**request, inputs={"prompt_embeds": reading})
    site.reaches(job, 0.3)
    site.kill(site.holder(job))
    done = site.client.wait(job)
    assert [attempt.outcome for attempt in done.attempts] == ["lost", "succeeded"]
    assert done.metrics.replayed_calls > 0
    assert done.metrics.replayed_calls + done.metrics.computed_calls == STEPS
    assert np.array_equal(clips.frames_of(done), clips.frames_of(site.client.generate("red circle", **request)))
