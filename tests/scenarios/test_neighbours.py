"""What one account's jobs, or one model's trouble, do to the others on a worker."""

import secrets
import shutil

import pytest

from farm import Client
from farm.models.presets import DEMO_FOLDER
from tests.support import faulty
from tests.support.harness import Site, until

pytestmark = pytest.mark.slow
PROMPT = "a red circle moving left"
CLIP = {"prompt": PROMPT, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def shared(servers, faulty_model):
    """One worker that holds two models."""
    with Site(servers, turn_seconds=1) as site:
        site.start("worker", "api", "keeper", **faulty.ENVIRONMENT)
        site.add_model("faulty", faulty_model)
        site.client.generate(**CLIP, model="faulty")
        yield site


@pytest.fixture
def account(shared):
    """Makes the client of a new, ordinary account."""

    def make():
        key = shared.client.request("POST", "/v1/keys", json={"name": secrets.token_hex(4)})["key"]
        return Client(shared.url, key)

    return make


def outcomes(job):
    return [attempt.outcome for attempt in job.attempts]


@pytest.mark.parametrize("priority", [0, 10])
def test_an_hour_of_video_gives_way_to_another_accounts_clip_on_another_model(account, priority):
    greedy, modest = account(), account()
    film = greedy.submit(**CLIP, seconds=3600, priority=priority)
    try:
        until(lambda: greedy.get(film).progress.step)
        clip = modest.submit(**CLIP, model="faulty")
        until(lambda: modest.get(clip).status == "succeeded", 40)
        paused_at = greedy.get(film).progress.step
        until(lambda: greedy.get(film).progress.step > paused_at)
        assert "crashed" not in outcomes(greedy.get(film))
    finally:
        greedy.cancel(film)


def test_two_long_jobs_take_turns_and_lose_nothing(account):
    request = {"prompt": PROMPT, "seed": 1, "quality": "exact", "format": "frames", "num_inference_steps": 100}
    first, second = account(), account()
    endless = first.submit(**request, seconds=3600)
    try:
        until(lambda: first.get(endless).progress.step)
        finite = second.submit(**request)
        until(lambda: second.get(finite).progress.step, 40)
        paused_at = first.get(endless).progress.step
        until(lambda: first.get(endless).progress.step > paused_at + 2)
        assert not second.get(finite).done
    finally:
        first.cancel(endless)
    assert second.wait(finite).outputs[0].sha256 == second.generate(**request).outputs[0].sha256


def test_one_accounts_nans_never_rest_the_worker(shared, account):
    careless = account()
    for _ in range(3):
        job = careless.wait(careless.submit(PROMPT, model="faulty", num_inference_steps=faulty.NAN, num_frames=1))
        assert job.error.code == "non_finite_output"
    assert account().generate(**CLIP, model="faulty").status == "succeeded"
    assert not shared.logged("worker", "resting")
    assert not shared.logged("worker", "self_test_failed")
    assert shared.worker("worker")["unfit"] == {}


def test_jobs_wait_for_a_models_folder_say_why_and_hold_up_no_others(shared, account, tmp_path):
    shared.add_model("unmounted", tmp_path / "model")
    patient = account()
    jobs = patient.submit_batch([CLIP | {"model": "unmounted"}] * 2).jobs
    until(lambda: len(shared.logged("worker", "load_failed")) >= 2)
    assert "not on this worker" in until(lambda: patient.get(jobs[0]).waiting, 10)
    assert account().generate(**CLIP).status == "succeeded"
    shutil.copytree(DEMO_FOLDER, tmp_path / "copy").rename(tmp_path / "model")
    assert [outcomes(patient.wait(job)) for job in jobs] == [["succeeded"]] * 2
