"""A stand-in for the Hugging Face Hub, on loopback, that serves folders as commits and can be made to fail."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.utils._http import default_client_factory

from tests.support.harness import Receiver

ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")
XET_ROUTES = "/xet"


class Hub(Receiver):
    """`trouble` may be an HTTP status or "silence", for every request, or one of these for the weights alone:

    "stall"      half of the file comes, and then nothing
    "trickle"    half of the file comes, and then a byte at a time
    "xet_stall"  the file is kept in xet storage, which never answers
    """

    def __init__(self):
        super().__init__(self._answer)
        handler = self._server.RequestHandlerClass
        handler.do_HEAD = handler.do_GET
        self.commits = {}
        self.heads = {}
        self.gated = set()
        self.requests = []
        self.requests_from_this_process = []
        self.served = []
        self.trouble = None
        self.holding = threading.Event()
        """Set once a request is being kept waiting."""
        self._stopped = threading.Event()

    def push(self, repository, folder):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = files
        self.heads[repository] = commit
        return commit

    def environment(self, home):
        """What makes a new process use this server, and keep its files under `home`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "NO_PROXY": "*",
            "no_proxy": "*",
        }

    def client(self):
        """For huggingface_hub in this process. Whatever address it asks for, it reaches this server."""

        def redirect(request):
            self.requests_from_this_process.append(request.url.path)
            request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=self.port)

        return httpx2.Client(event_hooks={"request": [redirect]}, trust_env=False)

    def stop(self):
        self._stopped.set()
        super().stop()

    def _answer(self, handler):
        path = unquote(urlsplit(handler.path).path)
        self.requests.append(path)
        if isinstance(self.trouble, int):
            return handler.reply(self.trouble)
        if path == f"{XET_ROUTES}/token":
            return self._give_xet_token(handler)
        if self.trouble == "silence" or path.startswith(XET_ROUTES):
            return self._hold()
        route = ROUTE.fullmatch(path)
        if route is None or route[1] not in self.heads:
            return handler.reply(401, X_Error_Code="RepoNotFound")
        repository, verb, revision, name = route.groups()
        commit = self.heads[repository] if revision in (None, "main") else revision
        if commit not in self.commits:
            return handler.reply(404, X_Error_Code="RevisionNotFound")
        if verb != "resolve":
            return handler.reply(200, json.dumps(self._listing(verb, repository, commit)).encode())
        if repository in self.gated:  # as on the Hub, its listing is public
            return handler.reply(401, X_Error_Code="GatedRepo")
        return self._serve_file(handler, commit, name)

    def _listing(self, verb, repository, commit):
        files = self.commits[commit].items()
        if verb == "tree":
            return [{"type": "file", "path": path, "size": len(body), "oid": _etag(body)} for path, body in files]
        siblings = [{"rfilename": path, "size": len(body), "blobId": _etag(body)} for path, body in files]
        return {"id": repository, "sha": commit, "siblings": siblings}

    def _serve_file(self, handler, commit, name):
        body = self.commits[commit].get(name)
        if body is None:
            return handler.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        trouble = self.trouble if name.endswith(".safetensors") else None
        headers = {"Content_Length": len(body), "ETag": f'"{_etag(body)}"', "X_Repo_Commit": commit}
        if trouble == "xet_stall":
            headers["X_Xet_Hash"] = hashlib.sha256(body).hexdigest()
            headers["X_Xet_Refresh_Route"] = f"{self.url}{XET_ROUTES}/token"
        if handler.command == "HEAD":
            return handler.reply(200, **headers)
        self.served.append(name)
        if trouble is None:
            return handler.reply(200, body, **headers)
        handler.reply(200, body[: len(body) // 2], **headers)
        if trouble == "trickle":
            while not self._stopped.wait(0.05):
                handler.wfile.write(b"\0")
        return self._hold()

    def _give_xet_token(self, handler):
        never = 2**33
        body = json.dumps({"casUrl": self.url + XET_ROUTES, "accessToken": "token", "exp": never}).encode()
        headers = {"X_Xet_Cas_Url": self.url + XET_ROUTES, "X_Xet_Access_Token": "token"}
        return handler.reply(200, body, X_Xet_Token_Expiration=never, **headers)

    def _hold(self):
        self.holding.set()
        return self._stopped.wait()


@contextmanager
def hub_in_use(home):
    """A Hub that this process and its children use, with an empty cache under `home`."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        environment = hub.environment(home)
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", environment["HF_HUB_CACHE"])
        patch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)  # as in an engine's process
        huggingface_hub.set_client_factory(hub.client)
        try:
            yield hub
        finally:
            huggingface_hub.set_client_factory(default_client_factory)


def _etag(body):
    return hashlib.sha1(body).hexdigest()
