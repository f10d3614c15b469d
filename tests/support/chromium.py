"""A Chromium for the tests: the one on PATH, or else Debian's headless shell, which costs half as much to run."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support import debian

NAMES = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome", "google-chrome-stable"]
# It looks up no name, and so reaches nothing but the farm under test.
FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-quic",
    "--disable-gpu",
]


def find():
    """The program, and the environment to run it in."""
    if found := next(filter(None, map(shutil.which, NAMES)), None):
        return found, dict(os.environ)
    root = debian.unpacked("chromium-headless-shell", "chromium-common", "fonts-liberation")
    return str(root / "usr/lib/chromium/chromium-headless-shell"), debian.environment(root, "usr/lib/chromium")


@contextmanager
def running():
    program, env = find()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, env=env, args=[*FLAGS, "--disable-gpu"])
