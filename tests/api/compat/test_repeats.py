"""A request that the `openai` package repeats makes one job."""

import secrets

import httpx2
import openai
import pytest

from tests.support.fake_worker import FakeWorker
from tests.support.small_files import PNG

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

AT_ONCE = {"Prefer": "wait=0"}
PICTURE = ("picture.png", PNG, "image/png")


class LosesFirstReplies(httpx2.HTTPTransport):
    def handle_request(self, request):
        reply = super().handle_request(request)
        if request.headers["x-stainless-retry-count"] == "0":
            reply.close()
            raise httpx2.ReadError("The reply was lost.")
        return reply


def create_video(client, prompt):
    client.videos.create(prompt=prompt)


def create_video_from_upload(client, prompt):
    client.videos.create(prompt=prompt, input_reference=PICTURE)


def generate_image(client, prompt):
    client.images.with_raw_response.generate(prompt=prompt, extra_headers=AT_ONCE)


def edit_image(client, prompt):
    client.images.with_raw_response.edit(model="sdxl", prompt=prompt, image=PICTURE, extra_headers=AT_ONCE)


@pytest.mark.parametrize("call", [create_video, create_video_from_upload, generate_image, edit_image])
def test_each_call_makes_one_job_though_its_first_reply_is_lost(api_only, monkeypatch, call):
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0)
    http_client = httpx2.Client(transport=LosesFirstReplies())
    prompt = secrets.token_hex(4)
    with openai.OpenAI(base_url=f"{api_only.url}/v1", api_key=api_only.key, http_client=http_client) as client:
        for calls in (1, 2):
            call(client, prompt)
            assert len(api_only.sql("SELECT id FROM jobs")) == calls


def send(site, key, retry_count, prompt="red"):
    headers = {"Authorization": f"Bearer {key}", "x-stainless-retry-count": str(retry_count)}
    return site.http.post("/v1/videos", json={"prompt": prompt}, headers=headers).json().get("id")


def test_a_repeat_continues_only_a_call_of_its_own_account_and_content(api_only):
    own, other = (FakeWorker(api_only).account(secrets.token_hex(4)).key for _ in range(2))
    first_tries = {send(api_only, own, 0), send(api_only, own, 0)}
    assert len(first_tries) == 2
    assert send(api_only, other, 1) not in first_tries
    assert send(api_only, own, 1, prompt="blue") not in first_tries
    assert {send(api_only, own, 1), send(api_only, own, 1)} == first_tries


def test_the_repeat_of_a_refused_call_is_not_taken_for_the_call_before(api_only):
    key = FakeWorker(api_only).account(secrets.token_hex(4), max_queued=1).key
    earlier = send(api_only, key, 0)
    assert send(api_only, key, 0) is None
    FakeWorker(api_only).finish()
    assert send(api_only, key, 1) not in (None, earlier)
