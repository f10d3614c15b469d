"""The gallery and the queue stay true while a person moves about, jobs come and go, and the connection fails."""

import re
import zipfile

import pytest
from playwright.sync_api import expect

from farm_api.dashboard.job_lists import GALLERY_JOBS, RECENT_JOBS
from tests.support.fake_worker import FakeWorker
from tests.support.visitor import sign_in, signed_in


@pytest.mark.slow
def test_the_gallery_keeps_its_filter_and_its_place(page, api_only):
    batch = api_only.client.submit_batch([{"prompt": "red", "name": f"shot-{n}"} for n in range(GALLERY_JOBS + 2)])
    api_only.client.cancel_batch(batch)
    sign_in(page, api_only)
    page.goto(f"{api_only.url}/gallery?status=canceled")
    page.get_by_label("Status").select_option("failed")
    page.wait_for_url("**status=failed*")
    page.go_back()
    expect(page.get_by_label("Status")).to_have_value("canceled")

    api_only.client.delete(page.locator(".tile").last.get_attribute("data-key"))
    page.get_by_role("link", name="Older").click()
    captions = page.locator(".tile > span.clipped")
    expect(captions).to_have_text(["shot-1 · red", "shot-0 · red"])
    page.locator(".tile").first.click()
    page.get_by_role("button", name="Delete").click()
    expect(captions).to_have_text(["shot-0 · red"])


def test_the_job_that_ended_last_tops_the_finished_ones(api_only):
    fake_worker = FakeWorker(api_only)
    patient = fake_worker.submit(priority=-5)
    for _ in range(RECENT_JOBS):
        fake_worker.submit()
    for _ in range(RECENT_JOBS + 1):
        fake_worker.finish()
    with signed_in(api_only) as visitor:
        for path in ("/queue", "/activity"):
            assert re.findall(r'href="jobs/(\w+)"', visitor.get(path).text)[0] == patient


@pytest.mark.slow
def test_a_live_page_tells_a_hung_connection_from_a_limit_and_recovers(page, api_only, console_errors):
    sign_in(page, api_only)
    page.clock.install()
    page.goto(f"{api_only.url}/queue")
    page.route("**/queue", lambda route: None)
    with page.expect_request("**/queue"):
        page.clock.fast_forward(3_000)
    page.clock.fast_forward(10_000)
    expect(page.locator("#toast")).to_contain_text("has not answered in 10 s")

    page.route("**/queue", lambda route: route.fulfill(status=429), times=1)
    page.clock.fast_forward(4_000)
    expect(page.locator("#toast")).to_contain_text("too many requests")
    assert "429" in console_errors.pop()
    page.unroute_all(behavior="ignoreErrors")
    page.clock.fast_forward(4_000)
    expect(page.locator("#toast")).to_be_hidden(timeout=30_000)


@pytest.mark.slow
def test_a_cancel_that_comes_too_late_says_so(page, api_only):
    fake_worker = FakeWorker(api_only)
    fake_worker.submit()
    sign_in(page, api_only)
    page.goto(f"{api_only.url}/queue")

    def finish_first(route):
        fake_worker.finish()
        route.continue_()

    page.route("**/cancel", finish_first)
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#toast")).to_have_text("Too late: it had succeeded already.")
    expect(page.locator("main")).to_be_focused()


@pytest.mark.slow
def test_a_batch_is_found_followed_canceled_downloaded_retried_and_searched(page, api_only):
    api_only.client.submit_batch([{"prompt": "red", "name": name} for name in ("opening", "chase", "ending")])
    sign_in(page, api_only)
    page.get_by_role("link", name="Batches").click()
    page.get_by_role("link", name="opening").click()
    FakeWorker(api_only).finish()
    expect(page.locator(".title")).to_contain_text("2 queued, 1 succeeded")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".title")).to_contain_text("1 succeeded, 2 canceled")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download all").click()
    assert zipfile.ZipFile(download.value.path()).namelist() == ["opening.mp4"]
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".title")).to_contain_text("2 queued ·")

    page.get_by_role("link", name="Search").click()
    page.get_by_label("Search").fill("CHASE")
    page.get_by_label("Search").press("Enter")
    expect(page.locator(".tile > span.clipped")).to_have_text(["chase · red"])
