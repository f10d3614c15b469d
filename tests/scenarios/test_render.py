"""A user's first day, through the whole farm."""

import hashlib
import io
import subprocess
import sys
from itertools import product

import av
import httpx2
import numpy as np
import pytest
from PIL import Image

from farm.models.presets import DEMO_FOLDER
from tests.support import clips, tiny
from tests.support.harness import until

DDPM = "google/ddpm-cifar10-32"
PROMPT = "a red circle moving left"


def test_a_prompt_becomes_a_clip_that_browsers_play_and_a_signed_webhook_says_so(farm, receiver):
    job = farm.client.generate(PROMPT, webhook={"url": receiver.url}, metadata={"shot": 7}, name="shot 7/ü.mp4")
    download = httpx2.get(job.outputs[0].url)
    content = download.content
    output = job.outputs[0]
    assert clips.meaning(clips.decode(content)) == ("red", "left")
    assert output.sha256 == hashlib.sha256(content).hexdigest()
    assert output.bytes == len(content)
    assert output.width == 128
    assert output.height == 128
    assert output.num_frames == 17
    assert output.fps == 8
    assert output.seconds == 2.125
    assert download.headers["Content-Disposition"] == "inline; filename*=UTF-8''shot%207_%C3%BC.mp4"
    assert content.index(b"moov") < content.index(b"mdat")
    with av.open(io.BytesIO(content)) as container:
        codec = container.streams.video[0].codec_context
        assert codec.name == "h264"
        assert codec.pix_fmt == "yuv420p"
        assert codec.colorspace == 1
        assert codec.color_primaries == 1
    assert Image.open(io.BytesIO(httpx2.get(output.poster_url).content)).size == (128, 128)
    assert httpx2.get(output.url.partition("?")[0]).status_code == 403
    assert httpx2.get(farm.http.get(f"/v1/jobs/{job.id}/content").headers["Location"]).content == content

    until(lambda: receiver.posts)
    [event] = receiver.events(farm.client.request("GET", "/v1/webhooks/secret")["secret"])
    assert event["type"] == "job.succeeded"
    assert event["data"]["id"] == job.id
    assert event["data"]["metadata"] == {"shot": 7}
    assert httpx2.get(event["data"]["outputs"][0]["url"]).content == content


def test_eight_prompts_are_stacked_and_an_exact_job_among_them_equals_plain_diffusers(farm):
    wanted = list(zip([*clips.COLOURS, "red", "blue"], ["left", "right", "up", "down"] * 2, strict=True))
    exact = {"prompt": PROMPT, "seed": 5, "quality": "exact", "format": "frames"}
    requests = [{"prompt": f"a {colour} square moving {way}", "seed": i} for i, (colour, way) in enumerate(wanted)]
    # A fresh load forgets whether stacking paid for other tests' jobs.
    farm.client.unload(farm.worker("worker")["id"], "demo")
    among, *others = farm.client.generate_batch([exact, *requests])
    assert [clips.meaning(clips.frames_of(job)) for job in others] == wanted
    assert min(job.metrics.max_batch for job in others) >= 4
    plain = clips.plain(DEMO_FOLDER, 5, prompt=PROMPT, **clips.DEMO_CALL)
    assert np.array_equal(clips.frames_of(among), plain)
    assert np.array_equal(clips.frames_of(farm.client.generate(**exact)), plain)


def test_a_hub_model_at_exact_equals_plain_diffusers_alone_and_among_others(farm):
    subprocess.run([sys.executable, "-m", "farm", "models", "add", "ddpm", DDPM], env=farm.environment(), check=True)
    exact = {"model": "ddpm", "quality": "exact", "num_inference_steps": 4, "seed": 3}
    alone = farm.client.generate(**exact, n=2)
    for index in range(2):
        assert np.array_equal(clips.frames_of(alone, index), clips.plain(DDPM, 3 + index, num_inference_steps=4))

    # Whether these two are stacked depends on how long a call takes just now.
    paired, _ = farm.client.generate_batch([{"model": "ddpm", "num_inference_steps": 12, "seed": 1}] * 2)
    assert np.abs(clips.frames_of(paired).astype(int) - clips.plain(DDPM, 1, num_inference_steps=12)).max() <= 1

    endless = farm.client.submit_batch([{"model": "ddpm", "num_inference_steps": 1000}] * 2).jobs
    try:
        until(lambda: farm.client.get(endless[0]).progress.step)
        among = farm.client.generate(**exact, priority=1)
        assert among.outputs[0].sha256 == alone.outputs[0].sha256
        assert not any(farm.client.get(job).done for job in endless)
    finally:
        for job in endless:
            farm.client.cancel(job)

    refused = farm.http.post("/v1/jobs", json={"model": "ddpm", "prompt": "a cat"})
    assert refused.status_code == 422
    assert refused.json()["error"]["param"] == "prompt"


def test_progress_is_reported_step_by_step_and_cancel_frees_the_engine(farm):
    job = farm.client.submit(PROMPT, num_inference_steps=1000)
    steps = []
    for now in farm.client.stream(job):
        steps.append(now.progress.step)
        if len(set(steps)) == 5 and not now.done:
            assert now.progress.total_steps == 1000
            assert now.progress.eta_seconds > 1
            assert farm.client.cancel(job).status == "canceled"
    assert steps == sorted(steps)
    assert now.status == "canceled"
    assert now.attempts[0].outcome == "canceled"
    assert now.outputs == []
    assert farm.client.generate(PROMPT).metrics.max_batch == 1, "the cancelled job should have left the engine"


def test_a_model_with_no_card_is_judged_by_the_worker_and_then_by_the_api(farm, tmp_path):
    farm.add_model("sd", tiny.saved(tiny.stable_diffusion, tmp_path / "sd"), defaults={"num_inference_steps": 2})
    early = farm.client.wait(farm.client.submit("red", model="sd", params={"etta": 1}))
    assert early.status == "failed"
    assert early.error.code == "invalid_request"
    assert "Did you mean 'eta'?" in early.error.message
    assert farm.http.post("/v1/jobs", json={"model": "sd", "prompt": "red", "params": {"etta": 1}}).status_code == 422
    for kind, width in product(["jpeg", "webp"], [None, 37]):
        job = farm.client.generate("red", model="sd", format=kind, width=width)
        picture = Image.open(io.BytesIO(httpx2.get(job.outputs[0].url).content))
        assert picture.format.lower() == kind
        assert picture.size == (width or 32, 32)
        assert job.request["num_inference_steps"] == 2


def test_a_model_that_no_worker_can_load_fails_its_jobs_with_the_cause_until_it_is_mended(farm, tmp_path):
    tiny.stable_diffusion().save_pretrained(folder := tmp_path / "pickled", safe_serialization=False)
    farm.add_model("pickled", folder)
    job = farm.client.wait(farm.client.submit("red", model="pickled", num_inference_steps=1))
    assert job.error.code == "model_unavailable"
    assert job.attempts == []
    assert "safetensors" in job.error.message
    assert "pickled" in farm.client.request("GET", "/v1/workers")["data"][0]["unfit"]
    farm.add_model("pickled", tiny.saved(tiny.stable_diffusion, folder))
    assert farm.client.wait(farm.client.retry(job)).status == "succeeded"


@pytest.mark.parametrize(("kind", "codec"), [("mov", "prores"), ("mp4", "h264")])
def test_colours_survive_encoding(farm, kind, codec):
    request = {"prompt": "a green circle moving up", "seed": 1, "quality": "exact", "num_frames": 20, "fps": 29.97}
    lossless, encoded = farm.client.generate_batch([request | {"format": "frames"}, request | {"format": kind}])
    with av.open(io.BytesIO(httpx2.get(encoded.outputs[0].url).content)) as container:
        stream = container.streams.video[0]
        assert stream.codec_context.name == codec
        assert stream.frames == 20
        assert str(stream.average_rate) == "30000/1001"
    colours = [clips.shape_colour(clips.frames_of(job)) for job in (lossless, encoded)]
    assert np.abs(colours[0] - colours[1]).max() <= 3
