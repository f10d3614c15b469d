"""Finds where an attempt can go on from, and fetches what earlier attempts stored. Damaged work is dropped."""

import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from farm.server.jobs import checkpoints
from farm.server.jobs.artifacts import SEGMENT_ROLES, STREAM_ROLES, Artifact
from farm.server.jobs.claim import Claim
from farm.server.storage.ledger import StoredObject
from farm.spec.errors import NotFound
from farm_worker.blame import Rewound
from farm_worker.media.outputs import Encoder
from farm_worker.supervisor.attempt.transfers import Transfers

log = structlog.get_logger()


@dataclass(frozen=True)
class StoredWork:
    """A job's windows and journals in the bucket."""

    transfers: Transfers
    claim: Claim
    encoder: Encoder

    def restore(self, earlier: Sequence[Artifact], part: range) -> set[int]:
        """Find the part's windows that are finished, and fetch the carries and the journal to go on from.

        Those windows are checked only by size here. A job that gives way often would otherwise read them at every turn.
        """
        work = [artifact for artifact in earlier if artifact.role != "input" and artifact.part in part]
        if not work:
            return set()
        stored = self.transfers.look_up(work)
        segments = [artifact for artifact in work if artifact.role in SEGMENT_ROLES]
        begun = {artifact.part for artifact in segments}
        bad = self._bad_windows(segments, stored, part)
        carries = {artifact.part: stored[artifact.key] for artifact in segments if artifact.role == "carry"}
        finished: set[int] = set()
        for shot in self.encoder.plan.shots_in(part):
            end = 1 + max(begun.intersection(shot), default=shot.start - 1)
            first_bad = min(bad.intersection(shot), default=end)
            first = self._go_back_to_carry(shot, min(end, first_bad), carries)
            if first < end:
                self._rewind(first)
            finished.update(range(shot.start, first))
        next_window = next((number for number in part if number not in finished), None)
        self._fetch_journal([chunk for chunk in work if chunk.role == "journal" and chunk.part == next_window], stored)
        return finished

    def fetch_finished(self, at_hand: Collection[int]) -> None:
        """Fetch what the outputs need of every window that isn't at hand. Raises `Rewound` at one that is damaged."""
        if len(at_hand) == self.encoder.plan.total_windows:
            return
        segments = self.transfers.write(checkpoints.held, SEGMENT_ROLES)
        stored = self.transfers.look_up(segments)
        for artifact in segments:
            path = self._path_for_assembly(artifact)
            if path is None or artifact.part in at_hand:
                continue
            try:
                self.transfers.download(stored[artifact.key], path)
            except NotFound:
                raise self.render_again(artifact.part) from None

    def render_again(self, number: int) -> Rewound:
        """Drop a damaged window, and the rest of its shot in its part. Returns the error that ends this attempt."""
        self._rewind(number)
        return Rewound(f"The bucket's copy of window {number} was damaged, so the job goes on from there.")

    def _rewind(self, number: int) -> None:
        plan = self.encoder.plan
        part = None
        stop = plan.shot_with(number).stop
        if self.claim.lease.part is not None:
            part = plan.part_with(number, self.claim.parts)
            stop = min(stop, plan.part(part, self.claim.parts).stop)
        self.transfers.write(checkpoints.rewind, range(number, stop), part)
        log.warning("stored_work_dropped", from_window=number)

    def _bad_windows(self, segments: Sequence[Artifact], stored: Mapping[str, StoredObject], part: range) -> set[int]:
        """Those whose frames or sound are missing, or of the wrong size."""
        needed = [artifact for artifact in segments if artifact.role != "carry"]
        damaged = self.transfers.find_damaged([stored[artifact.key] for artifact in needed]) if needed else set()
        shown = {number for number in part if self.encoder.plan.window(number).played}
        missing = shown - {artifact.part for artifact in needed}
        return missing | {artifact.part for artifact in needed if artifact.key in damaged}

    def _go_back_to_carry(self, shot: range, first: int, carries: Mapping[int, StoredObject]) -> int:
        """The last window up to `first` that a render can start at. The carry that it needs is fetched."""
        while shot.start < first < shot.stop:
            carry = carries.get(first - 1)
            if carry and self._fetch_carry(carry, self.encoder.workspace.carry(first - 1)):
                break
            first -= 1
        return first

    def _fetch_carry(self, carry: StoredObject, path: Path) -> bool:
        """Returns whether it came whole. One with no recorded hash is judged by its own checksums."""
        try:
            self.transfers.download(carry, path)
        except NotFound:
            return False
        return carry.sha256 is not None or _is_whole_zip(path)

    def _fetch_journal(self, chunks: Sequence[Artifact], stored: Mapping[str, StoredObject]) -> None:
        for chunk in chunks:
            try:
                self.transfers.download(stored[chunk.key], self.encoder.workspace.replay(chunk.position))
            except NotFound:
                return  # the calls from here on are computed again

    def _path_for_assembly(self, artifact: Artifact) -> Path | None:
        """Where the encoder looks for an artifact, if outputs are assembled from it."""
        if artifact.role == "piece" or (artifact.role in STREAM_ROLES and self.encoder.format == "mp4"):
            return self.encoder.piece(artifact.part)
        if artifact.role == "sound":
            return self.encoder.workspace.sound(artifact.part)
        return None


def _is_whole_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError):
        return False
