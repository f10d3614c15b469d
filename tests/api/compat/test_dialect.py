"""How the dialect's fields become a job, with no worker."""

import base64
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from farm.server.jobs import transitions
from farm.spec.job import Failure, Metrics
from tests.support.fake_worker import FakeWorker
from tests.support.harness import until
from tests.support.samples import SampleWorker
from tests.support.small_files import MP4_HEAD, PNG, data_url

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning")


@pytest.fixture
def client(api_only):
    with openai.OpenAI(base_url=f"{api_only.url}/v1", api_key=api_only.key) as made:
        yield made


def request_of(api_only, reply):
    assert reply.status_code == 200, reply.text
    return api_only.http.get(f"/v1/jobs/{reply.json()['id']}").json()["request"]


def test_json_a_form_and_the_openai_package_make_the_same_job(api_only, client):
    fields = {"model": "Wan-AI/Wan2.2-T2V-A14B-Diffusers", "prompt": "123", "size": "832x480", "seconds": "4"}
    extra = {"num_frames": 33, "fps": 16, "seed": 2**64 - 1, "guidance_scale_2": 2.5, "enable_teacache": True}
    extra |= {"safety_identifier": "u", "num_outputs_per_prompt": 2, "enable_upscaling": False, "scheduler": "euler"}
    extra |= {"extra_params": {"sigmas": [1, 0.5], "mode": "soft"}, "webhook": {"url": "http://127.0.0.1:9/"}}
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in (fields | extra).items()}
    replies = [
        api_only.http.post("/v1/videos", json=fields | extra | {"negative_prompt": None}),
        api_only.http.post("/v1/videos", data=texts),
        api_only.http.post("/v1/videos", files={name: (None, text) for name, text in texts.items()}),
        client.videos.with_raw_response.create(**fields, extra_body=extra).http_response,
    ]
    first, *others = (request_of(api_only, reply) for reply in replies)
    assert others == [first] * 3
    wanted = {"model": "wan2.2-a14b", "prompt": "123", "width": 832, "height": 480, "num_frames": 33, "n": 2}
    wanted |= {"seed": 2**64 - 1, "scheduler": "euler", "quality": "fast", "metadata": {"user": "u"}}
    assert first.items() >= wanted.items()
    assert first["params"] == {"sigmas": [1, 0.5], "mode": "soft", "guidance_scale_2": 2.5}


def test_a_form_that_was_cut_short_makes_no_job(api_only):
    body = "prompt=red&seconds=12"
    kind = "Content-Type: application/x-www-form-urlencoded"
    head = ["POST /v1/videos HTTP/1.1", "Host: farm", f"Authorization: Bearer {api_only.key}", kind]
    with socket.create_connection(("127.0.0.1", api_only.settings.port)) as connection:
        connection.sendall("\r\n".join([*head, f"Content-Length: {len(body)}", "", body[:-1]]).encode())
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(12) == b"HTTP/1.1 400"
    assert api_only.sql("SELECT id FROM jobs") == []


def test_a_reference_starts_or_extends_the_video(api_only, client):
    file_id = api_only.http.post("/v1/files", files={"file": PNG}).json()["id"]
    made = client.videos.with_raw_response.create(prompt="red", extra_body={"input_reference": {"file_id": file_id}})
    assert request_of(api_only, made.http_response)["inputs"] == {"image": file_id}
    linked = {"prompt": "red", "video_reference": '{"video_url": "http://127.0.0.1:9/a.mp4"}'}
    assert request_of(api_only, api_only.http.post("/v1/videos", data=linked))["inputs"] == {
        "video": "http://127.0.0.1:9/a.mp4"
    }
    upload = {"data": {"prompt": "red"}, "files": {"input_reference": ("a.mp4", MP4_HEAD, "video/mp4")}}
    once, again = (api_only.http.post("/v1/videos", **upload, headers={"Idempotency-Key": "k"}) for _ in range(2))
    assert list(request_of(api_only, once)["inputs"]) == ["video"]
    assert once.json()["id"] == again.json()["id"]


@pytest.mark.parametrize(
    ("route", "fields", "param", "words"),
    [
        ("videos", {"size": "big"}, "size", "WIDTHxHEIGHT"),
        ("videos", {"size": "128x128", "width": 64}, "size", "disagrees"),
        ("videos", {"size": "720x1280"}, "width", "only 128x128"),
        ("videos", {"size": "0x128"}, "width", "greater"),
        ("videos", {"model": "sora-2"}, "model", "no model"),
        ("videos", {"true_cfg_scal": 1}, "true_cfg_scal", "Did you mean 'true_cfg_scale'?"),
        ("videos", {"guidance_scale_2": 1}, "params.guidance_scale_2", "no such argument"),
        ("videos", {"enable_upscaling": True}, "enable_upscaling", "no such feature"),
        ("videos", {"lora": {"name": "a", "path": "/weights/a"}}, "lora", "no path"),
        ("videos", {"input_reference": "/tmp/a.png"}, "inputs.image", "POST /v1/files"),
        ("videos", {"input_reference": "data:,a", "reference_url": "data:,b"}, "reference_url", "only one"),
        ("videos", {"enable_teacache": True, "quality": "exact"}, "enable_teacache", "forbids"),
        ("images/generations", {"num_frames": 9}, "num_frames", "one frame"),
        ("images/edits", {"images": [{"image_url": "data:,a"}], "image": "data:,b"}, "images", "not both"),
        ("videos/sync", {"n": 2}, "n", "one file"),
        ("images/generations", {"stream": True}, "stream", "no such feature"),
        ("images/generations", {"background": "transparent"}, "background", "no such feature"),
        ("images/generations", {"output_format": "webp"}, "output_format", "png or jpeg"),
        ("images/edits", {}, "image", "Give the picture"),
        ("images/edits", {"images": [{"image_url": "data:,a"}]}, "model", "edits no pictures"),
    ],
)
def test_what_cannot_be_honoured_is_refused(api_only, route, fields, param, words):
    reply = api_only.http.post(f"/v1/{route}", json={"prompt": "red"} | fields)
    assert reply.status_code == 422, reply.text
    assert reply.json()["error"]["param"] == param
    assert words in reply.text
    assert api_only.sql("SELECT id FROM jobs") == []


def test_a_stray_or_refused_upload_makes_no_job_and_leaves_no_file(api_only):
    before = api_only.sql("SELECT id FROM files")
    for field, more, param in [
        ("control_reference", {}, "control_reference"),
        ("input_reference", {"width": 8}, "width"),
    ]:
        reply = api_only.http.post("/v1/videos", data={"prompt": "red"} | more, files={field: ("a.png", PNG)})
        assert reply.json()["error"]["param"] == param
    assert api_only.sql("SELECT id FROM jobs") == []
    assert api_only.sql("SELECT id FROM files") == before


def test_a_videos_status_follows_its_job_and_other_accounts_see_nothing(api_only, client):
    video = client.videos.create(prompt="red")
    fake_worker = FakeWorker(api_only)
    with pytest.raises(openai.ConflictError, match="queued"):
        client.videos.download_content(video.id)
    fake_worker.claim()
    assert video.status == "queued"
    assert client.videos.retrieve(video.id).status == "in_progress"
    api_only.http.post(f"/v1/jobs/{video.id}/cancel")
    ended = client.videos.poll(video.id)
    assert ended.status == "failed"
    assert ended.error.code == "canceled"
    stranger = client.with_options(api_key=api_only.http.post("/v1/keys", json={"name": "stranger"}).json()["key"])
    for call in (stranger.videos.retrieve, stranger.videos.download_content, stranger.videos.delete):
        with pytest.raises(openai.NotFoundError):
            call(video.id)
    assert list(stranger.videos.list()) == []


def test_a_route_that_waits_gives_the_file_or_the_failure_and_is_not_repeated(api_only, client):
    fake_worker = FakeWorker(api_only)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(api_only.http.post, "/v1/videos/sync", data={"prompt": "red"})
        lease = until(fake_worker.claim)
        fake_worker.finish(lease)
        assert waiting.result().content == b"clip"
        assert waiting.result().headers["X-Request-Id"] == lease.job_id
        assert waiting.result().headers["Content-Type"] == "video/mp4"
        waiting = pool.submit(client.images.generate, prompt="red")
        fake_worker.do(
            transitions.fail, until(fake_worker.claim), Failure(code="render_failed", message="It drew NaNs.")
        )
        with pytest.raises(openai.InternalServerError, match="It drew NaNs"):
            waiting.result(30)
    assert len(api_only.sql("SELECT id FROM jobs")) == 2
    reply = api_only.http.post("/v1/images/generations", json={"prompt": "red"}, headers={"Prefer": "wait=0"})
    assert reply.status_code == 202
    assert reply.json()["status"] == "queued"


def test_a_list_whose_items_differ_in_a_form_is_refused_and_not_misread(client):
    with pytest.raises(openai.UnprocessableEntityError, match="as JSON text"):
        client.videos.create(prompt="red", extra_body={"loras": [{"name": "a"}, {"name": "b", "scale": 0.5}]})


def test_an_empty_prompt_needs_a_reference(api_only):
    assert api_only.http.post("/v1/videos", json={"prompt": ""}).status_code == 422
    assert api_only.http.post("/v1/videos", json={"prompt": "", "input_reference": data_url(PNG)}).is_success


def test_a_picture_larger_than_a_chunk_comes_whole(api_only, client):
    worker = SampleWorker(api_only)
    content = random.Random(0).randbytes(1_000_001)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.images.generate, model="sdxl", prompt="red", n=2)
        lease = until(lambda: worker.claim(model="sdxl"))
        outputs = [worker.store(lease, "output", content, "png", part) for part in range(2)]
        worker.do(transitions.succeed, lease, outputs, Metrics())
        assert [base64.b64decode(image.b64_json) for image in waiting.result(30).data] == [content] * 2
