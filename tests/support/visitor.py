"""Using the dashboard, with a browser or without."""

import re
from contextlib import contextmanager

import httpx2


@contextmanager
def signed_in(site, key=None):
    """It sends the cookie and the CSRF token, as a page's script does."""
    with httpx2.Client(base_url=site.url, timeout=60) as visitor:
        visitor.post("/sign-in", headers={"Authorization": f"Bearer {key or site.key}"}).raise_for_status()
        visitor.headers["X-CSRF-Token"] = re.search(r'"csrf-token" content="(\w+)"', visitor.get("/sign-in").text)[1]
        yield visitor


def sign_in(page, site):
    page.goto(site.http.post("/v1/sign-in-links").json()["url"])
    page.get_by_role("heading", name="Create").wait_for()
    page.wait_for_load_state()


def render(page, site):
    """Submit the form, and return the job whose page that leads to."""
    page.wait_for_load_state()
    page.get_by_role("button", name="Render").click()
    page.wait_for_url("**/jobs/job_*")
    return site.client.get(page.url.rpartition("/")[2])
