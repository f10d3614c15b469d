"""Commands, preemption and stages, on a real worker."""

import gzip
import json
import threading

import httpx2
import pytest

from tests.support import clips, tiny
from tests.support.harness import Receiver, until

PROMPT = "a red circle moving left"
EXACT = {"prompt": PROMPT, "seed": 1, "quality": "exact", "format": "frames", "num_inference_steps": 40}


@pytest.fixture
def tell(farm):
    def command(action, **body):
        path = f"/v1/workers/{farm.worker('worker')['id']}/{action}"
        return farm.http.post(path, json=body, headers={"Prefer": "wait=60"}).raise_for_status().json()

    yield command
    assert command("wake")["status"] == "done"


@pytest.fixture(scope="module")
def undisturbed(farm):
    return farm.client.generate(**EXACT).outputs[0].sha256


@pytest.fixture(scope="module")
def other_model(farm, tmp_path_factory):
    folder = tiny.saved(tiny.stable_diffusion, tmp_path_factory.mktemp("steering") / "sd")
    farm.add_model("steered", folder, defaults={"num_inference_steps": 2})
    return folder


def test_an_urgent_job_of_another_model_overtakes_a_running_one_which_loses_nothing(farm, undisturbed, other_model):
    farm.client.generate("red", model="steered")
    slow = farm.reaches(farm.client.submit(**EXACT), 0.1)
    urgent = farm.client.generate("red", model="steered", priority=5)
    slow = farm.client.wait(slow)
    assert urgent.finished_at < slow.finished_at
    assert len(slow.attempts) == 1
    assert slow.outputs[0].sha256 == undisturbed
    assert 0 < urgent.metrics.gpu_seconds < slow.metrics.gpu_seconds < (slow.finished_at - slow.started_at).seconds + 1


def test_sleep_hands_a_job_back_and_wake_resumes_it_on_the_same_engine(farm, tell, undisturbed):
    engine = farm.engine("worker").pid
    job = farm.reaches(farm.client.submit(**EXACT), 0.2)
    assert tell("sleep")["status"] == "done"
    worker = farm.worker("worker")
    assert worker["state"] == "asleep"
    assert {held["place"] for held in worker["models"].values()} == {"host"}
    assert "asleep" in until(lambda: farm.client.get(job).waiting)
    assert "Wake it first" in tell("preload", model="demo")["error"]
    tell("wake")
    job = farm.client.wait(job)
    assert job.metrics.replayed_calls >= 10
    assert job.outputs[0].sha256 == undisturbed
    assert farm.engine("worker").pid == engine


def test_a_drained_worker_finishes_its_job_and_takes_no_more(farm, tell):
    running = farm.reaches(farm.client.submit(PROMPT), 0.01)
    assert tell("drain")["status"] == "done"
    assert [attempt.outcome for attempt in farm.client.get(running).attempts] == ["succeeded"]
    held = farm.client.submit(PROMPT, num_inference_steps=1)
    tell("preload", model="demo")
    assert farm.worker("worker")["state"] == "drained"
    assert farm.client.get(held).status == "queued"
    tell("wake")
    assert farm.client.wait(held).status == "succeeded"


def test_models_are_preloaded_kept_up_to_date_and_unloaded(farm, tell, other_model):
    assert [tell("unload", model="steered")["status"], tell("preload", model="steered")["status"]] == ["done"] * 2
    assert farm.worker("worker")["models"]["steered"]["load_seconds"] > 0
    farm.add_model("steered", other_model, defaults={"num_inference_steps": 3})
    [row] = until(lambda: farm.sql("SELECT card FROM models WHERE name = 'steered' AND card IS NOT NULL"))
    assert row["card"]["parameters"]["num_inference_steps"]["default"] == 3
    tell("unload", model="steered")
    assert "steered" not in farm.worker("worker")["models"]
    farm.add_model("absent", other_model / "nowhere")
    assert tell("preload", model="absent")["status"] == "failed"


def test_the_profilers_trace_comes_from_the_bucket(farm, tell):
    assert "not running" in tell("profile/stop")["error"]
    tell("profile/start")
    farm.client.generate(PROMPT, num_inference_steps=1)
    trace = json.loads(gzip.decompress(httpx2.get(tell("profile/stop")["trace_url"]).content))
    assert any(event.get("name", "").startswith("aten::") for event in trace["traceEvents"])


def test_stages_and_a_batchs_webhook_go_through_the_whole_farm(farm, receiver):
    source = farm.client.submit(PROMPT, num_inference_steps=12)
    body = {"jobs": [{"prompt": PROMPT, "inputs": {"video": source.id}}], "webhook": {"url": receiver.url}}
    batch = farm.client.request("POST", "/v1/batches", json=body)
    until(lambda: receiver.posts)
    [event] = receiver.events(farm.client.request("GET", "/v1/webhooks/secret")["secret"])
    assert event["type"] == "batch.finished"
    assert event["data"]["id"] == batch["id"]
    assert event["data"]["counts"] == {"succeeded": 1}
    assert clips.meaning(clips.frames_of(farm.client.get(batch["jobs"][0]["id"]))) == ("red", "left")


def test_a_slow_input_url_doesnt_hold_the_gpu_nor_outlast_a_cancel(farm):
    picture = httpx2.get(farm.client.generate(PROMPT, num_inference_steps=1).outputs[0].poster_url)
    release = threading.Event()
    with Receiver(lambda request: release.wait(60) and request.reply(200, picture.content)) as slow:
        stuck = farm.client.submit(PROMPT, inputs={"image": slow.url}, num_inference_steps=1, priority=1)
        dropped = farm.client.submit(PROMPT, inputs={"image": slow.url}, num_inference_steps=1, priority=1)
        farm.client.generate(PROMPT, num_inference_steps=1)
        assert [farm.client.get(job).status for job in (stuck, dropped)] == ["running"] * 2
        farm.client.cancel(dropped)
        until(lambda: farm.worker("worker")["jobs"] == [stuck.id], 30)
        release.set()
        assert [attempt.outcome for attempt in farm.client.wait(stuck).attempts] == ["succeeded"]
