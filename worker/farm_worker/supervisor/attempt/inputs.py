"""Brings a job's inputs to its workspace. What a URL gives is kept in the bucket, so every attempt has the same."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from farm.server.jobs import checkpoints
from farm.server.jobs.artifacts import Artifact
from farm.server.outbound import http
from farm.server.outbound.policy import Policy
from farm.server.storage.ledger import StoredObject
from farm.spec import limits
from farm.spec.errors import InvalidRequest, LeaseLost, NotFound
from farm.spec.request import JobRequest, param_of
from farm.spec.source_fit import Measured
from farm_worker.blame import Rewound
from farm_worker.media import scratch
from farm_worker.media.inputs import InputReader
from farm_worker.protocol import Workspace
from farm_worker.supervisor.attempt.transfers import Transfers

URL_SECONDS = 300
WINDOWS_AHEAD = 3


@dataclass(frozen=True)
class InputFetcher:
    request: JobRequest
    reader: InputReader
    workspace: Workspace
    policy: Policy
    downloads: Transfers
    uploads: Transfers

    def fetch_all(self, earlier: Sequence[Artifact], names: Collection[str]) -> None:
        """Fetch and decode these inputs, and every URL that the job has no copy of: its other parts wait for those."""
        copies = self._copies(earlier)
        urls = {name for name, source in self.request.sources.items() if source.startswith("http")}
        wanted = {*names, *(urls - copies.keys())}
        for name in self.reader.names:
            if name in wanted:
                self._fetch(name, copies.get(name))
                with self._forgetting_if_refused(name):
                    self.reader.take(name, self._path(name))

    def measure(self, name: str, earlier: Sequence[Artifact]) -> Measured:
        """Fetch a picture or a video, and measure it. The file stays for `fetch_all`."""
        self._fetch(name, self._copies(earlier).get(name))
        with self._forgetting_if_refused(name):
            return self.reader.measure(name, self._path(name))

    def _copies(self, earlier: Sequence[Artifact]) -> dict[str, StoredObject]:
        """The job's own copy of each input that it has one of."""
        held = [artifact for artifact in earlier if artifact.role == "input"]
        stored = self.downloads.look_up(held)
        return {artifact.facts["name"]: stored[artifact.key] for artifact in held}

    def _path(self, name: str) -> Path:
        return self.workspace.path / f"source-{name}"

    def _is_url(self, name: str) -> bool:
        return self.request.sources[name].startswith("http")

    def _position(self, name: str) -> int:
        return list(self.request.sources).index(name)

    def _fetch(self, name: str, copy: StoredObject | None) -> None:
        if self._path(name).exists():  # it was fetched to be measured
            return
        if copy and self._download_copy(name, copy):
            return
        if not self._is_url(name):
            cause = "The bucket has lost or damaged this input. Upload or render it again, and submit a new job."
            raise NotFound(f"{param_of(name)}: {cause}")
        self._download_url(name)
        self._keep(name, lost_copy=copy)

    def _download_copy(self, name: str, copy: StoredObject) -> bool:
        """Returns False if the job's own copy is missing or damaged."""
        if copy.bytes:
            scratch.require_room(self.workspace.path, copy.bytes, param_of(name))
        try:
            self.downloads.download(copy, self._path(name))
        except NotFound:
            return False
        return True

    def _download_url(self, name: str) -> None:
        url = self.request.sources[name]
        require_room = partial(scratch.require_room, self.workspace.path, param=param_of(name))
        try:
            http.download(
                self.policy,
                url,
                self._path(name),
                limits.FILE_BYTES,
                URL_SECONDS,
                self.downloads.check,
                on_size=require_room,
            )
        except (InvalidRequest, http.Unreachable) as error:
            raise type(error)(f"{param_of(name)}: {error.message}") from None

    def _keep(self, name: str, lost_copy: StoredObject | None) -> None:
        """Store what a URL gave. If it gave something else before, the job starts again, so as not to join the two."""
        position = self._position(name)
        fetched = self.uploads.upload(self._path(name), "input", 0, {"name": name}, position=position)
        changed = False
        if lost_copy:
            new_copy = self.uploads.look_up([fetched])[fetched.key]
            changed = new_copy.sha256 != lost_copy.sha256
        self.uploads.write(checkpoints.keep_input, fetched, changed=changed)
        if changed:
            raise Rewound(f"The bucket lost {param_of(name)} and its URL has changed, so the job starts again.")

    @contextmanager
    def _forgetting_if_refused(self, name: str) -> Iterator[None]:
        """Let a retry fetch the URL again, by when it may give a good file."""
        try:
            yield
        except InvalidRequest:
            if self._is_url(name):
                self.uploads.write(checkpoints.forget_input, self._position(name))
            raise


@dataclass(frozen=True)
class ExcerptFeeder:
    """Decodes a long input a few windows ahead of the engine, so that the disk holds no more than those."""

    reader: InputReader
    windows: Iterator[int]
    """Those to be rendered, in order."""

    def begin(self) -> None:
        for number in islice(self.windows, WINDOWS_AHEAD):
            self.reader.write_excerpts(number)

    def advance(self) -> None:
        """Decode one more. If the attempt has been stopped, it still has what was rendered to store."""
        with suppress(LeaseLost):
            for number in islice(self.windows, 1):
                self.reader.write_excerpts(number)
