"""Brings a job's inputs to its workspace. What a URL gives is kept in the bucket, so every attempt has the same."""

import io
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from farm.server.jobs import checkpoints, fingerprints
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.fingerprints import Ingredients
from farm.server.outbound import http
from farm.server.outbound.policy import Policy
from farm.server.storage.ledger import StoredObject
from farm.spec import limits
from farm.spec.card import Card
from farm.spec.errors import InvalidRequest, LeaseLost, NotFound
from farm.spec.plan import Plan
from farm.spec.request import JobRequest, param_of, picture_name, rejoin_name
from farm.spec.resolve import footage_input
from farm.spec.source_fit import Measured
from farm.spec.values import refused
from farm_worker.blame import Rewound
from farm_worker.media import scratch
from farm_worker.media.inputs import InputReader
from farm_worker.supervisor.attempt.transfers import Transfers
from farm_worker.workspace import Workspace

URL_SECONDS = 300
WINDOWS_AHEAD = 3


def with_source_cuts(request: JobRequest, card: Card, held: Sequence[Artifact]) -> JobRequest:
    """Give a request the cuts of the job that made its video, unless it names its own."""
    name = footage_input(request, card)
    for artifact in held:
        if artifact.facts["name"] == name and request.source_cuts is None:
            return request.model_copy(update={"source_cuts": artifact.facts.get("cuts")})
    return request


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
        for index, scene in enumerate(self.request.scenes or []):
            if scene.rejoin and wanted & {rejoin_name(index), picture_name(index, "last_image")}:
                self._fetch_rejoined(index, copies[rejoin_name(index)])

    def ingredients(self, model_fingerprint: str) -> Ingredients:
        """What the job's fingerprints are made of. It must have its copy of every input that they need."""
        has_files = self.request.sources or self.request.loras or self.request.reuse
        held = self.downloads.write(checkpoints.held, ["input", "lora"]) if has_files else []
        return Ingredients(model_fingerprint, held, fingerprints.contents_of(held, self.downloads.look_up(held)))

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

    def _fetch_rejoined(self, scene: int, carry: StoredObject) -> None:
        """Write the frames that the next scene goes on from, and the last of them for this one to end on."""
        name = rejoin_name(scene)
        if not self._download_copy(name, carry):
            raise NotFound(f"{name}: The bucket has lost or damaged the reused job's frame. Leave this out.")
        with np.load(self._path(name)) as saved:
            tail = saved["tail"]
        self._path(name).unlink()
        _, height, width, _ = tail.shape
        if (width, height) != self.reader.rendered_size:
            raise refused(name, "The reused job has another size. Ask for that size, or leave this out.")
        _save_frames(self.workspace.decoded_input(name), tail)
        _save_frames(self.workspace.decoded_input(picture_name(scene, "last_image")), tail[-1:])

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


def _save_frames(path: Path, frames: NDArray[np.uint8]) -> None:
    """Write a few frames through Python's own file, since `np.save` reports a full disk with no errno."""
    buffer = io.BytesIO()
    np.save(buffer, frames)
    path.write_bytes(buffer.getbuffer())


class ExcerptFeeder:
    """Decodes a long input a few windows ahead of the engine, so that the disk holds no more than those."""

    def __init__(self, reader: InputReader, plan: Plan, part: range, finished: Collection[int]) -> None:
        self._reader = reader
        self._lead_in = plan.lead_in(part, finished)
        self._windows = (number for number in part if number not in finished)
        self._faded_from = [number for number in finished if plan.window(number).ahead and number + 1 not in finished]

    def begin(self) -> None:
        for number in self._faded_from:  # the next window's fingerprint needs this, even after a stop
            self._reader.excerpt_hashes(number)
        if self._lead_in is not None:
            self._reader.write_excerpts(self._lead_in)
        for number in islice(self._windows, WINDOWS_AHEAD):
            self._reader.write_excerpts(number)

    def advance(self) -> None:
        """Decode one more. If the attempt has been stopped, it still has what was rendered to store."""
        number = next(self._windows, None)
        if number is not None:
            with suppress(LeaseLost):
                self._reader.write_excerpts(number)
