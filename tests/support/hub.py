"""A stand-in for the Hugging Face Hub, on loopback, that serves folders as commits."""

import hashlib
import json
import re
from urllib.parse import unquote, urlsplit

import httpx2

from tests.support.harness import Receiver


class Hub(Receiver):
    def __init__(self):
        super().__init__(self._answer)
        self._server.RequestHandlerClass.do_HEAD = self._server.RequestHandlerClass.do_GET
        self.commits, self.heads, self.gated, self.served = {}, {}, set(), []

    def push(self, repository, folder):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = self.heads[repository] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = files
        return commit

    def client(self):
        """For huggingface_hub. Whatever address it asks for, it reaches this server."""

        def redirect(request):
            request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=self.port)

        return httpx2.Client(event_hooks={"request": [redirect]}, trust_env=False)

    def _answer(self, handler):
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        repository, verb, revision, name = re.fullmatch(route, unquote(urlsplit(handler.path).path)).groups()
        if repository not in self.heads:
            return handler.reply(401, X_Error_Code="RepoNotFound")
        if (commit := self.heads[repository] if revision in (None, "main") else revision) not in self.commits:
            return handler.reply(404, X_Error_Code="RevisionNotFound")
        files = self.commits[commit]
        ids = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if verb == "tree":
            tree = [{"type": "file", "path": path, "size": len(files[path]), "oid": ids[path]} for path in files]
            return handler.reply(200, json.dumps(tree).encode())
        if verb != "resolve":
            siblings = [{"rfilename": path, "size": len(files[path]), "blobId": ids[path]} for path in files]
            return handler.reply(200, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode())
        if repository in self.gated:  # as on the Hub, its listing is public
            return handler.reply(401, X_Error_Code="GatedRepo")
        if name not in files:
            return handler.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        body = files[name] if handler.command == "GET" else b""
        self.served += [name] if body else []
        return handler.reply(200, body, Content_Length=len(files[name]), ETag=f'"{ids[name]}"', X_Repo_Commit=commit)
