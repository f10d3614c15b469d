"""An ordinary Firefox, driven through geckodriver. Playwright needs a build of its own, which no package has."""

import asyncio
import os
import shutil
import subprocess
from contextlib import contextmanager

import httpx2

from farm.cli.local.identity import free_port, is_free
from farm.cli.local.programs import install
from tests.support import debian
from tests.support.harness import until

# It looks up no name, and so reaches nothing but the farm under test.
PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.connectivity-service.enabled": False,
    "network.captive-portal-service.enabled": False,
}
WAIT_MILLISECONDS = 60_000
ENTER = "\ue007"


class Firefox:
    """The few WebDriver commands that a test needs. Finding an element waits for it."""

    def __init__(self, session):
        self._session = session

    def command(self, path, **body):
        reply = self._session.post(path, json=body)
        assert reply.is_success, reply.text[:500]
        return reply.json()["value"]

    def find(self, selector):
        [element_id] = self.command("element", using="css selector", value=selector).values()
        return f"element/{element_id}"

    def click(self, selector):
        element = self.find(selector)
        # WebDriver doesn't scroll to an element that is in the window but under the page's header.
        scroll = "document.querySelector(arguments[0]).scrollIntoView({block: 'center'})"
        self.command("execute/sync", script=scroll, args=[selector])
        self.command(f"{element}/click")

    def type(self, selector, text):
        self.command(f"{self.find(selector)}/value", text=str(text))

    def evaluate(self, expression):
        return self.command("execute/sync", script=f"return {expression}", args=[])


def _find_firefox():
    """The options that name the one on PATH, or else Debian's; and the environment to run it in."""
    if shutil.which("firefox"):
        return {}, dict(os.environ)  # geckodriver finds it, inside a snap too
    root = debian.unpacked("firefox-esr", "fonts-liberation")
    return {"binary": str(root / "usr/lib/firefox-esr/firefox-esr")}, debian.environment(root)


def _find_driver():
    """The one on PATH, or else conda-forge's. Debian has none."""
    if found := shutil.which("geckodriver"):
        return found
    with debian.folder_for("geckodriver") as prefix:
        if not (prefix / "bin/geckodriver").exists():
            asyncio.run(install(["geckodriver"], prefix))
    return prefix / "bin/geckodriver"


@contextmanager
def running():
    program, env = _find_firefox()
    port = free_port()
    command = [_find_driver(), "--port", str(port), "--websocket-port", str(free_port())]
    options = {"args": ["-headless"], "prefs": PREFERENCES, **program}
    wanted = {"alwaysMatch": {"moz:firefoxOptions": options, "timeouts": {"implicit": WAIT_MILLISECONDS}}}
    with (
        subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as driver,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        try:
            until(lambda: not is_free(port))
            session_id = http.post("session", json={"capabilities": wanted}).json()["value"]["sessionId"]
            address = http.base_url.join(f"session/{session_id}")
            http.base_url = address
            try:
                yield Firefox(http)
            finally:
                http.delete(address)
        finally:
            driver.terminate()
