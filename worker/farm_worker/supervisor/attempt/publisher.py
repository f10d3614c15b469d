"""Moves an attempt's files between its workspace and the bucket: what it starts from, its checkpoints, its outputs."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from farm.server.jobs import checkpoints, transitions
from farm.server.jobs.artifacts import SEGMENT_ROLES, Artifact
from farm.server.outbound.http import Unreachable
from farm.spec.card import Card
from farm.spec.errors import InvalidRequest, NotFound
from farm.spec.job import Metrics
from farm.spec.plan import make_plan
from farm.spec.request import JobRequest
from farm_worker.media.inputs import InputReader
from farm_worker.media.outputs import Encoder
from farm_worker.protocol import Journalled, Stepped, Workspace
from farm_worker.supervisor.attempt.transfers import Transfers

Fetch = Callable[[str, Path], None]


class Publisher:
    def __init__(self, request: JobRequest, card: Card, workspace: Workspace, transfers: Transfers) -> None:
        self._request, self._workspace, self._transfers = request, workspace, transfers
        self._plan = make_plan(request, card)
        self._encoder = Encoder(request, self._plan, workspace)
        self._reader = InputReader(request, self._plan, card, workspace)
        self._seconds: dict[str, float] = defaultdict(float)
        self._earlier: list[Artifact] = []

    def prepare(self, model_fingerprint: str, fetch: Fetch) -> int | None:
        """Fetch what the engine needs. Returns the first part to render, or None if all are done."""
        transfers, workspace = self._transfers, self._workspace
        self._earlier = transfers.write(checkpoints.begin, self._request, model_fingerprint)
        first = 1 + max((found.part for found in self._earlier if found.role in SEGMENT_ROLES), default=-1)
        if first == self._plan.parts:
            return None
        with self.timing("fetching"):
            for found in self._earlier:
                if found.role == "carry":
                    transfers.download(found.key, workspace.carry(found.part))
                elif found.role == "journal" and found.part == first:
                    with suppress(NotFound):  # the calls are computed again
                        transfers.download(found.key, workspace.replay(found.position))
            to_open = first <= self._plan.parts - len(self._plan.windows)
            for name in self._reader.names:
                if to_open or name != self._plan.opening:
                    self._fetch_input(name, fetch)
        return first

    def _fetch_input(self, name: str, fetch: Fetch) -> None:
        path = self._workspace.path / "input"
        if held := [found for found in self._earlier if found.role == "input" and found.facts["name"] == name]:
            self._transfers.download(held[0].key, path)
        else:
            try:
                fetch(self._request.inputs[name], path)
            except (InvalidRequest, Unreachable) as error:
                raise type(error)(f"inputs.{name}: {error.message}") from None
        self._reader.take(name, path)

    def store_chunk(self, report: Journalled, superseded: bool) -> None:
        path = self._workspace.chunk(report.part, report.first_call)
        if not superseded:
            with self.timing("journalling"):
                chunk = replace(self._transfers.upload(path, "journal", report.part, {}), position=report.first_call)
                self._transfers.write(checkpoints.commit_chunk, chunk, report.calls)
        path.unlink()

    def store_part(self, part: int) -> None:
        """A job of one part goes straight on to its output."""
        with self.timing("encoding"):
            self._encoder.encode(part)
        if self._plan.parts > 1:
            with self.timing("uploading"):
                self._transfers.write(checkpoints.commit_segment, list(self._upload_part(part)))
            self._workspace.carry(part).unlink(missing_ok=True)

    def _upload_part(self, part: int) -> Iterator[Artifact]:
        encoder, upload = self._encoder, self._transfers.upload
        piece, played = encoder.piece(part), self._plan.window(part).played
        if played and encoder.is_streamed(part):
            longest = max(len(window.played) for window in self._plan.windows)
            facts = {"seconds": float(len(played) / encoder.rate), "longest": float(longest / encoder.rate)}
            yield upload(encoder.segment(part), "stream", part, facts, "video/mp2t")
        if played and not (encoder.is_streamed(part) and piece == encoder.segment(part)):
            yield upload(piece, "piece", part, {})
        if (sound := self._workspace.sound(part)).exists():
            yield upload(sound, "sound", part, {})
        if (carry := self._workspace.carry(part)).exists():
            yield upload(carry, "carry", part, {})

    def publish(self, latest: Stepped | None) -> None:
        with self.timing("fetching"):
            for found in self._earlier:
                if path := self._place_of(found):
                    self._transfers.download(found.key, path)
        published = []
        for output in range(self._plan.outputs):
            with self.timing("encoding"):
                path, facts, poster = self._encoder.assemble(output)
            with self.timing("uploading"):
                published.append(self._transfers.upload(path, "output", output, facts.model_dump(), facts.content_type))
                if poster:
                    published.append(self._transfers.upload(poster, "poster", output, {}, "image/jpeg"))
            path.unlink()
        metrics, steps = (latest.metrics, latest.progress.total_steps) if latest else (Metrics(), None)
        seconds = metrics.stage_seconds | {stage: round(spent, 3) for stage, spent in self._seconds.items()}
        metrics = metrics.model_copy(update={"stage_seconds": seconds})
        self._transfers.write(transitions.succeed, published, metrics, steps)

    def _place_of(self, found: Artifact) -> Path | None:
        """Where an earlier attempt's object goes, if outputs are assembled from it."""
        if found.role == "piece" or (found.role == "stream" and self._encoder.format == "mp4"):
            return self._encoder.piece(found.part)
        return self._workspace.sound(found.part) if found.role == "sound" else None

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds[stage] += time.monotonic() - started
