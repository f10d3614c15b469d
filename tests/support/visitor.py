"""A dashboard session with no browser."""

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
