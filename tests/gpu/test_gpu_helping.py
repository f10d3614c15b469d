"""Two real workers on one card share a job: by its calls, by their rows, and by their tokens over NCCL."""

import pytest
from safetensors.torch import load

from farm_worker.speed.distance import relative_l2
from tests.support import gpu, tiny
from tests.support.harness import until

NAMES = ("worker-1", "worker-2")
JOB = {"prompt": "a red circle", "seed": 1, "format": "latents", "num_inference_steps": 30}
PICTURE = JOB | {"model": "sd3", "width": 32, "height": 32}
VIDEO = JOB | {"model": "wan", "width": 96, "height": 96, "num_frames": 5}
UNGUIDED = VIDEO | {"guidance_scale": 1}
ROUNDING = 0.05


def latents_of(site, job):
    return load(site.http.get(f"/v1/jobs/{job.id}/content", follow_redirects=True).content)["latents"]


def render_with_help(site, request):
    """The first jobs may end before their helper has loaded the model, or compiled it."""

    def job_if_helped():
        job = site.client.generate(**request)
        return job if job.metrics.max_gpus == 2 else None

    return until(job_if_helped)


def distance_from_alone(site, job, request):
    return relative_l2(latents_of(site, job), latents_of(site, site.client.generate(**request, gpus=1)))


def is_helped(site, job):
    metrics = site.client.get(job).metrics
    return bool(metrics and metrics.helpers)


@pytest.mark.parametrize("compile", ["off", "on"])
def test_a_helper_changes_no_result_even_if_it_freezes_and_dies(site, tmp_path, compile):
    for name in NAMES:  # NCCL refuses two ranks on one card, unless they seem to be on two hosts
        settings = {"split_seconds": 0, "lease_seconds": 60, "compile": compile}
        site.start(name, wait=False, **settings, NCCL_HOSTID=name, OMP_NUM_THREADS=1)
    site.start("api")
    site.add_model("wan", tiny.saved(lambda: gpu.wide_wan(layers=1), tmp_path / "wan"))
    site.add_model("sd3", tiny.saved(tiny.sd3, tmp_path / "sd3"))
    site.wait_for(*NAMES)

    exact = VIDEO | {"quality": "exact"}
    assert distance_from_alone(site, render_with_help(site, exact), exact) == 0
    for request in (VIDEO, UNGUIDED, PICTURE):
        assert distance_from_alone(site, render_with_help(site, request), request) < ROUNDING

    long = UNGUIDED | {"num_inference_steps": 1000}
    job = site.client.submit(**long)
    [helper] = set(NAMES) - {site.holder(job)}
    until(lambda: is_helped(site, job))
    with site.frozen(helper):
        until(lambda: not is_helped(site, job))
    site.kill(helper)
    done = site.client.wait(job)
    assert [attempt.outcome for attempt in done.attempts] == ["succeeded"]
    assert distance_from_alone(site, done, long) < ROUNDING
