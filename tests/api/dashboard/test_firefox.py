"""The dashboard's main path in Firefox."""

import pytest

from tests.support import debian, firefox
from tests.support.samples import picture


@pytest.fixture
def browser():
    try:
        with firefox.running() as running:
            yield running
    except debian.NotInstalled as error:
        pytest.skip(str(error))


def render(browser, farm):
    browser.click("#create .primary")
    browser.find(".title .badge.succeeded")
    return farm.client.get(browser.evaluate("location.pathname").rpartition("/")[2])


def test_a_person_signs_in_renders_goes_back_to_the_draft_and_searches(browser, farm, tmp_path):
    (tmp_path / "start.png").write_bytes(picture())
    browser.command("url", url=farm.client.sign_in_link())
    browser.type("[name=prompt]", "a red circle in Firefox")
    browser.type('[data-param="inputs.image"] [type=file]', tmp_path / "start.png")
    browser.find(".drop img[src]")
    browser.click("#add-scene")
    browser.type(".scene > textarea", "a blue square")
    browser.type(".scene > input", 1)
    first = render(browser, farm)
    assert len(first.request["scenes"]) == 2
    browser.find('video[src*=".mp4"]:not([hidden])')  # playing it would take the system's H.264 decoder

    browser.command("back")
    browser.find(".drop.filled img[src]")
    second = render(browser, farm)
    assert second.id != first.id
    assert second.request == first.request | {"seed": second.request["seed"]}

    browser.click("nav [href=gallery]")
    browser.type("[type=search]", f"firefox{firefox.ENTER}")
    browser.find("[type=search][value=firefox]")  # only the page of results has that attribute
    browser.find(".tile")
    assert browser.evaluate("document.querySelectorAll('.tile').length") == 2
