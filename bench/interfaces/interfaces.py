"""One farm, as each of its interfaces reaches it."""

import subprocess
import sys
from functools import partial

import openai

PROMPT = "a red circle moving left"
WAIT = {"Prefer": "wait=100"}


class Interfaces:
    def __init__(self, site, visitor, scale):
        self.site = site
        self.scale = scale
        """1 for a usual input, and 10 for a large one."""
        self.folder = site.folder.path
        self.http = partial(_send, site.http)
        self.dashboard = partial(_send, visitor)
        self.client = site.client
        self.openai = openai.OpenAI(base_url=f"{site.url}/v1", api_key=site.key)
        self.client.set_limits("admin", requests_per_second=10**6, max_queued=10**7)

    def cli(self, *arguments):
        command = [sys.executable, "-m", "farm", *map(str, arguments)]
        subprocess.run(command, env=self.site.environment(), cwd=self.folder, check=True, capture_output=True)

    def queued_job(self):
        return self.client.submit(PROMPT).id

    def write(self, name, content):
        path = self.folder / name
        path.write_bytes(content)
        return path

    def download(self, send, path):
        """Save a reply to the user's disk. `send` is `http` or `dashboard`."""
        self.write("out.mp4", send(path).content)


def upload(send, content):
    return send("/v1/files", files={"file": content}).json()["id"]


def _send(session, path, method=None, **options):
    has_body = bool(options.keys() & {"json", "data", "files"})
    method = method or ("POST" if has_body else "GET")
    return session.request(method, path, follow_redirects=True, **options).raise_for_status()
