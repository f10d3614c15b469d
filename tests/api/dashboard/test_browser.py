"""The dashboard as a person uses it, in real Chromium."""

import hashlib
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from farm.server.jobs import transitions
from farm.spec.job import Failure
from tests.support import clips
from tests.support.fake_worker import FakeWorker
from tests.support.harness import until
from tests.support.visitor import render, sign_in

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="console.error(1)"></textarea>'


def until_video(page, condition):
    """Playwright's own wait_for_function needs eval, which the page's policy forbids."""
    until(lambda: page.locator("video").evaluate(f"video => {condition}"))


def test_a_person_signs_in_submits_watches_plays_downloads_and_extends(page, farm, receiver, tmp_path):
    page.goto(farm.url)
    page.get_by_label("API key").fill(f" {farm.key} ")
    page.get_by_role("button", name="Sign in").click()
    start = np.full((128, 128, 3), 25, np.uint8)
    start[40:72, 40:72] = clips.COLOURS["red"]
    Image.fromarray(start).save(tmp_path / "start.png")
    prompt = f"a red square moving left\n{MARKUP}"
    page.get_by_label("Prompt", exact=True).fill(prompt)
    page.get_by_label("Start from a picture").set_input_files(tmp_path / "start.png")
    page.get_by_label("Seed", exact=True).fill(str(2**62 + 1))
    page.get_by_text("More settings").click()
    page.get_by_label("Steps").fill("40")
    page.get_by_label("Webhook").fill(receiver.url)
    job = render(page, farm)
    assert job.request["prompt"] == prompt
    assert job.request["seed"] == 2**62 + 1
    assert page.evaluate("document.cookie") == ""

    expect(page.locator(".stage")).to_contain_text(re.compile(r"Step \d+ of 40"))
    until_video(page, "video.currentTime > 0.5 && video.videoWidth === 128")
    expect(page.locator("blockquote")).to_contain_text(MARKUP)
    for words in ("Succeeded", "Denoising", "Delivered"):
        expect(page.locator("main")).to_contain_text(words)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    content = download.value.path().read_bytes()
    job = farm.client.get(job)
    assert download.value.suggested_filename == f"{job.id}.mp4"
    assert hashlib.sha256(content).hexdigest() == job.outputs[0].sha256
    assert np.abs(clips.decode(content)[0].astype(int) - start).mean() < 4

    page.get_by_role("link", name="Extend").click()
    page.get_by_label("Steps").fill("2")
    page.get_by_label("Webhook").fill("")
    sequel = farm.client.wait(render(page, farm))
    assert sequel.status == "succeeded"
    assert sequel.request["inputs"] == {"video": job.id}
    assert sequel.request["prompt"] == prompt
    page.get_by_role("link", name="Smooth").click()
    smoothed = farm.client.wait(render(page, farm))
    assert smoothed.outputs[0].fps == 2 * sequel.outputs[0].fps
    page.get_by_role("link", name="Gallery").click()
    until(lambda: page.locator(f'[href$="{job.id}"] img').evaluate("poster => poster.naturalWidth") == 128)
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_the_player_follows_a_long_job_as_it_renders(page, farm):
    sign_in(page, farm)
    page.get_by_label("Prompt", exact=True).fill("a red circle moving left")
    page.get_by_label("Seconds").fill("1")
    for prompt, seconds in [("a red circle moving up", "1"), ("a blue square moving right", "600")]:
        page.get_by_role("button", name="Add a scene").click()
        page.get_by_label("The next scene").last.fill(prompt)
        page.get_by_label("Its seconds").last.fill(seconds)
    job = render(page, farm)
    try:
        assert [scene["seconds"] for scene in job.request["scenes"]] == [1, 1, 600]
        until_video(page, "video.currentTime > 0")
        loaded = page.locator("video").evaluate("video => video.duration")
        page.locator("video").evaluate("video => video.playbackRate = video.defaultPlaybackRate = 4")
        until_video(page, f"video.currentTime > {loaded} + 2.5")
        assert farm.client.get(job).status == "running"
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator(".title")).to_contain_text("Canceled")
    finally:
        farm.client.cancel(job)


def test_the_form_follows_the_model_and_points_at_a_mistake(page, api_only, console_errors):
    sign_in(page, api_only)
    page.get_by_label("Prompt", exact=True).fill("kept")
    page.get_by_label("Model").select_option("sdxl")
    page.get_by_label("Width").fill("9000")
    page.get_by_role("button", name="Render").click()
    expect(page.locator(".invalid + #complaint")).to_contain_text("8192")
    expect(page.get_by_label("Width")).to_be_focused()
    assert "422" in console_errors.pop()
    page.get_by_label("Width").fill("512")
    job = render(page, api_only)
    assert job.model == "sdxl"
    assert job.request["prompt"] == "kept"
    assert job.request["width"] == 512


def test_the_queue_is_live_and_jobs_are_canceled_retried_and_deleted(page, api_only):
    fake_worker = FakeWorker(api_only)
    first = fake_worker.submit()
    second = fake_worker.submit()
    sign_in(page, api_only)
    page.goto(f"{api_only.url}/queue")
    lease = fake_worker.claim()
    third = fake_worker.submit(inputs={"video": first})
    expect(page.locator(f'[data-key="{third}"]')).to_contain_text(f"waits for the output of {first}")
    expect(page.locator(f'[data-key=Rendering] [data-key="{first}"]')).to_be_visible()
    page.locator(f'[data-key="{second}"]').get_by_role("button", name="Cancel").click()
    expect(page.locator(f'[data-key="{second}"]')).to_contain_text("Canceled")
    fake_worker.do(transitions.fail, lease, Failure(code="render_failed", message=MARKUP))
    expect(page.locator(f'[data-key="{first}"]')).to_contain_text(MARKUP)

    page.locator(f'[data-key="{first}"]').click()
    page.get_by_role("button", name="Retry").click()
    page.get_by_role("link", name=first).click()
    expect(page.locator("dt:text('retried as') + dd a")).to_be_visible()
    page.get_by_role("button", name="Delete").click()
    page.wait_for_url("**/gallery")
    assert api_only.sql("SELECT status, retry_of FROM jobs ORDER BY seq") == [
        {"status": "canceled", "retry_of": None},
        {"status": "failed", "retry_of": None},
        {"status": "queued", "retry_of": first},
    ]


def test_an_admin_drains_a_worker_and_wakes_it(page, farm):
    sign_in(page, farm)
    page.get_by_role("link", name="Workers").click()
    (worker,) = farm.http.get("/v1/workers").json()["data"]
    expect(page.locator(".worker")).to_contain_text(worker["id"])
    try:
        page.get_by_role("button", name="Drain").click()
        expect(page.locator(".worker .badge")).to_have_text("Drained")
        page.get_by_role("button", name="Wake").dispatch_event("click", {"detail": 2})  # a double click's second half
        assert page.get_by_role("button", name="Wake").is_enabled()
        page.get_by_role("button", name="Wake").click()
        expect(page.locator(".worker .badge")).to_have_text("Idle")
    finally:
        farm.http.post(f"/v1/workers/{worker['id']}/wake", headers={"Prefer": "wait=30"})


def test_no_page_is_wider_than_a_phone(page, api_only):
    job = api_only.client.submit("w" * 3000, negative_prompt="w" * 3000, metadata={"w" * 200: "w" * 200})
    page.set_viewport_size({"width": 340, "height": 700})
    sign_in(page, api_only)
    lists = ["queue", "gallery?status=", "batches", "models", "workers", "accounts"]
    for path in ["", f"?like={job.id}", f"jobs/{job.id}", "models/demo", "account?name=admin", *lists]:
        page.goto(f"{api_only.url}/{path}")
        assert page.evaluate("document.documentElement.scrollWidth") == 340, path
