"""Pictures, sound, files and previews: what the form offers for each, and how pages show it."""

import hashlib
import re

import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import save

from tests.support.fake_worker import FakeWorker
from tests.support.harness import until
from tests.support.samples import CARDS, SampleWorker, picture, silence
from tests.support.visitor import render, sign_in, signed_in


@pytest.fixture
def sample_worker(api_only):
    """Other tests share the API, and expect its usual models."""
    made = SampleWorker(api_only)
    made.add_models()
    yield made
    made.do(lambda tx: tx.run("DELETE FROM jobs; DELETE FROM loras"))
    for name in CARDS:
        api_only.http.delete(f"/v1/models/{name}").raise_for_status()


def add_lora(api_only, name, part):
    content = save({"a.lora_A.weight": np.zeros(1, np.float32)})
    digest = hashlib.sha256(content).hexdigest()
    api_only.http.put(f"/v1/weights/{digest}", content=content)
    api_only.http.post("/v1/loras", json={"name": name, part: [digest]}).raise_for_status()


def widths(page, selector):
    return page.locator(selector).evaluate_all("pictures => pictures.map(picture => picture.naturalWidth)")


@pytest.mark.slow
def test_each_kind_of_output_is_shown_as_what_it_is(page, api_only, sample_worker):
    pictures = sample_worker.finished("canvas", "png", picture(), n=3, width=256, height=256)
    sound = sample_worker.finished("choir", "wav", silence(), seconds=1, sample_rate=8000)
    files = [sample_worker.finished("demo", "frames", b"zip"), sample_worker.finished("canvas", "latents", b"tensors")]
    sign_in(page, api_only)
    until(lambda: widths(page, ".tile img") == [256, 256])
    assert page.locator(".tile .tags").all_inner_texts() == ["latents", "frames", "1 s", "\u00d7 3"]

    page.goto(f"{api_only.url}/jobs/{pictures}")
    assert widths(page, ".screen img") == [256] * 3
    assert page.get_by_role("link", name="Download").count() == 3
    for action in ("Use as input", "Upscale with lens"):
        page.goto(f"{api_only.url}/jobs/{pictures}")
        assert page.get_by_role("link", name="Smooth").count() == 0
        page.get_by_role("link", name=action).last.click()
        assert render(page, api_only).request["inputs"] == {"image": f"{pictures}/2"}
    page.goto(f"{api_only.url}/jobs/{sound}")
    until(lambda: page.locator("audio").evaluate("audio => audio.duration") == 1)
    for job_id, suffix, posters in zip(files, (".zip", ".safetensors"), ([256], []), strict=True):
        page.goto(f"{api_only.url}/jobs/{job_id}")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        assert download.value.suggested_filename == job_id + suffix
        assert widths(page, ".screen img") == posters

    lease = sample_worker.begin(model="canvas", previews=1)
    page.goto(f"{api_only.url}/jobs/{lease.job_id}")
    sample_worker.preview(lease)
    until(lambda: widths(page, ".screen img") == [256])


@pytest.mark.slow
def test_the_form_offers_what_the_card_does_and_copies_a_job_exactly(page, api_only, sample_worker):
    add_lora(api_only, "ink", "file")
    add_lora(api_only, "two-part", "high")
    sign_in(page, api_only)
    page.get_by_label("Model").select_option("choir")
    expect(page.locator(".lora, [name=size]")).to_have_count(0)
    assert page.get_by_label("Seconds").get_attribute("placeholder") == "1"
    assert page.get_by_label("Width").count() == 0

    page.get_by_label("Model").select_option("canvas")
    page.get_by_label("Width").wait_for()
    page.get_by_text("More settings").click()
    page.get_by_text("Pipeline arguments").click()
    assert page.locator(".lora").all_inner_texts() == ["ink"]
    page.get_by_role("checkbox", name="ink").check()
    typed = {"Prompt": "\n7", "Scale of ink": "0.5", "Eta": "0.25", "Prompt 2": "true", "Sigmas": "[1, 0.5]"}
    for label, text in typed.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_label("Use karras").select_option("true")
    page.get_by_label("Scheduler").select_option("unipc")
    page.get_by_label("Format").select_option("latents")
    page.get_by_text("Exact", exact=True).click()
    for label in ("Image", "Mask image"):
        page.get_by_label(label, exact=True).set_input_files(
            {"name": "a", "mimeType": "image/png", "buffer": picture()}
        )
    asked = render(page, api_only).request
    assert asked["params"] == {"eta": 0.25, "prompt_2": "true", "sigmas": [1, 0.5], "use_karras": True}
    assert asked["prompt"] == "\n7"
    assert asked["loras"] == [{"name": "ink", "scale": 0.5}]
    assert asked["scheduler"] == "unipc"
    assert asked["format"] == "latents"
    assert asked["quality"] == "exact"
    assert list(asked["inputs"]) == ["image", "mask_image"]

    page.get_by_role("link", name="Use settings").click()
    assert render(page, api_only).request == asked


def test_the_gallery_pages_through_every_job_once(api_only):
    made = api_only.http.post("/v1/batches", json={"jobs": [{"prompt": "red"}] * 65}).json()["jobs"]
    seen = []
    addresses = ["gallery?status=queued"]
    with signed_in(api_only) as visitor:
        while addresses:
            text = visitor.get(addresses[0].replace("&amp;", "&")).text
            seen += re.findall(r'href="jobs/(\w+)"', text)
            addresses = re.findall(r'rel="next" href="([^"]+)"', text)
        assert seen == [job["id"] for job in reversed(made)]
        for path in ("/gallery?status=lost", "/gallery?model=%00", "/jobs/%00", "/?model=none", "/?like=%00"):
            assert visitor.get(path).status_code == 422
        for form in ({}, {"model": "demo", "size[a]": "1"}, {"model": "demo", "params": "1"}, {"model[]": "demo"}):
            assert visitor.post("/jobs", data=form).status_code == 422


@pytest.mark.slow
def test_smoothing_a_film_takes_all_of_it_and_not_its_last_scenes_length(page, api_only):
    worker = FakeWorker(api_only)
    film = api_only.client.submit(scenes=[{"prompt": "red", "seconds": 3}, {"prompt": "blue", "seconds": 1}])
    worker.finish()
    sign_in(page, api_only)
    page.goto(f"{api_only.url}/?after={film.id}&model=smooth")
    expect(page.get_by_label("Seconds")).to_have_value("")
    assert render(page, api_only).request.get("num_frames") is None
