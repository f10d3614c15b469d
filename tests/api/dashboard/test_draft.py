"""The form keeps what a person has put in it, sends only what it shows, and points at their mistakes."""

import pytest
from playwright.sync_api import expect

from tests.support.fake_worker import FakeWorker
from tests.support.samples import picture
from tests.support.visitor import render, sign_in

pytestmark = pytest.mark.slow

LARGEST_SEED = 2**64 - 1
PICTURE = {"name": "start.png", "mimeType": "image/png", "buffer": picture()}


def choose_picture(page):
    page.get_by_label("Start from a picture").set_input_files(PICTURE)


def add_scene(page, prompt, seconds):
    page.get_by_role("button", name="Add a scene").click()
    page.get_by_label("The next scene").last.fill(prompt)
    page.get_by_label("Its seconds").last.fill(seconds)


def choose_model(page, name):
    page.get_by_label("Model").select_option(name)
    page.wait_for_url(f"**/?*model={name}")


def test_after_back_a_picture_is_used_only_while_it_shows(page, api_only):
    sign_in(page, api_only)
    page.get_by_label("Prompt", exact=True).fill("first")
    choose_picture(page)
    expect(page.locator(".drop img[src]")).to_be_visible()
    first = render(page, api_only)

    page.go_back()
    expect(page.locator(".drop.filled")).to_contain_text("start.png")
    expect(page.locator(".drop img[src]")).to_be_visible()
    assert render(page, api_only).request["inputs"] == first.request["inputs"]

    page.go_back()
    page.get_by_role("button", name="Remove", exact=True).click()
    choose_picture(page)
    page.reload()  # a file that was never uploaded can't outlast the page
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("first")
    expect(page.locator(".drop.filled")).to_have_count(0)
    assert not render(page, api_only).request.get("inputs")


def test_the_draft_outlasts_back_another_model_and_signing_in_again(page, api_only):
    sign_in(page, api_only)
    page.get_by_label("Prompt", exact=True).fill("red")
    page.get_by_label("Seconds").fill("2")
    page.get_by_label("Seed", exact=True).fill(str(LARGEST_SEED - 1))
    page.get_by_label("Seed", exact=True).press("ArrowUp")
    add_scene(page, "green", "3")
    page.get_by_text("Fast", exact=True).click()
    page.get_by_text("More settings").click()
    page.get_by_label("Hold colours").select_option("true")
    choose_picture(page)
    choose_model(page, "sdxl")
    choose_model(page, "demo")
    asked = render(page, api_only).request
    assert [(scene["prompt"], scene["seconds"]) for scene in asked["scenes"]] == [("red", 2), ("green", 3)]
    assert asked["seed"] == LARGEST_SEED - 1
    assert asked["quality"] == "fast"
    assert asked["hold_colour"] is True
    assert list(asked["inputs"]) == ["image"]

    page.go_back()
    page.get_by_label("The next scene").wait_for()
    page.context.clear_cookies()
    page.reload()
    page.get_by_label("API key").fill(api_only.key)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_label("The next scene").wait_for()
    assert render(page, api_only).request == asked

    page.get_by_role("link", name="Create").click()
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("")


def test_a_scenes_mistake_is_shown_at_its_field_and_the_first_has_the_default_length(page, api_only, console_errors):
    sign_in(page, api_only)
    page.get_by_label("Prompt", exact=True).fill("red")
    add_scene(page, "green", "1")
    add_scene(page, "blue", "0")
    shown_default = float(page.locator("[name=seconds]").get_attribute("placeholder"))
    page.get_by_role("button", name="Render").click()
    expect(page.locator(".scene.invalid + #complaint")).to_have_text("It should be greater than 0")
    expect(page.get_by_label("Its seconds").last).to_be_focused()
    assert "422" in console_errors.pop()
    page.get_by_label("Its seconds").last.fill("1")
    assert render(page, api_only).request["scenes"][0]["seconds"] == pytest.approx(shown_default, abs=0.01)


def test_a_model_that_no_worker_has_loaded_may_extend_a_clip(page, api_only):
    fake_worker = FakeWorker(api_only)
    clip = fake_worker.submit()
    fake_worker.finish()
    sign_in(page, api_only)
    page.goto(f"{api_only.url}/?after={clip}")
    choose_model(page, "wan2.2-5b")
    expect(page.locator("form")).not_to_contain_text("can't start from")
    assert render(page, api_only).request["inputs"] == {"video": clip}


def test_a_storyboard_is_written_reordered_copied_and_has_one_shot_redone(page, api_only, console_errors):
    sign_in(page, api_only)
    page.get_by_label("Prompt", exact=True).fill("red")
    for prompt in ("blue", "green"):
        add_scene(page, prompt, "1")
    page.get_by_text("The first scene's own settings").click()
    page.locator("#first-scene").get_by_label("Own negative prompt").fill("dull")
    blue = page.locator(".scene").first
    blue.get_by_label("How it begins").select_option("Cut")
    blue.get_by_text("Its own settings").click()
    blue.get_by_label("Open on a picture").set_input_files(PICTURE)
    blue.get_by_label("Own seed").fill("seven")
    page.get_by_role("button", name="Move this scene up").last.click()
    page.get_by_role("button", name="Render").click()
    own_seed = page.locator(".scene").last.get_by_label("Own seed")
    expect(own_seed).to_be_focused()
    expect(page.locator("#complaint")).to_have_text("It should be a whole number")
    assert "422" in console_errors.pop()
    own_seed.fill("7")
    film = render(page, api_only)
    first, second, third = film.request["scenes"]
    assert first["negative_prompt"] == "dull"
    assert second == {"prompt": "green", "seconds": 1}
    assert third == {"prompt": "blue", "seconds": 1, "cut": True, "seed": 7, "image": third["image"]}

    api_only.client.cancel(film)
    page.get_by_role("link", name="Redo this shot").last.click()
    expect(page.get_by_label("The next scene").last).to_be_focused()
    redone = render(page, api_only).request
    new_seed = redone["scenes"][2]["seed"]
    assert new_seed != 7
    assert redone == film.request | {"reuse": film.id, "scenes": [first, second, third | {"seed": new_seed}]}
