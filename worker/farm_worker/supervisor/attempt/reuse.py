"""Takes from an earlier job the windows that would come out the same, and stores them as this job's own."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.server.jobs import checkpoints
from farm.server.jobs.artifacts import Artifact, Role
from farm.server.jobs.fingerprints import Fingerprints
from farm.spec.errors import NotFound
from farm_worker.media.outputs import Encoder
from farm_worker.supervisor.attempt import uploads
from farm_worker.supervisor.attempt.transfers import Transfers

OldWindow = Mapping[Role, Artifact]


@dataclass(frozen=True)
class Reuser:
    fetching: Transfers
    storing: Transfers
    encoder: Encoder
    fingerprints: Fingerprints

    def take(self, job_id: str, wanted: Collection[int]) -> list[int]:
        """Take as many as can be of the wanted windows. The last carry of each shot is left at hand."""
        fingerprints = [self.fingerprints.of(number) for number in sorted(wanted)]
        offered = _by_fingerprint(self.fetching.write(checkpoints.offered_by, job_id, fingerprints))
        taken = []
        for shot in self.encoder.plan.shots:
            fetched = self._fetch_run([number for number in shot if number in wanted], offered)
            for number in fetched:
                self.encoder.adopt(number)
                uploads.store_window(self.storing, self.encoder, number, self.fingerprints, reused=True)
                if number != fetched[-1]:
                    self.encoder.workspace.carry(number).unlink(missing_ok=True)
            taken += fetched
        return taken

    def _fetch_run(self, rest_of_shot: Sequence[int], offered: Mapping[str, OldWindow]) -> list[int]:
        """Fetch windows in order until one can't be had. The run ends with the shot, or where a render can go on."""
        fetched = []
        for number in rest_of_shot:
            old = offered.get(self.fingerprints.of(number))
            if not (old and self._fetch(number, old)):
                break
            fetched.append(number)
        if len(fetched) < len(rest_of_shot):
            while fetched and not self.encoder.workspace.carry(fetched[-1]).exists():
                fetched.pop()
        return fetched

    def _fetch(self, number: int, old: OldWindow) -> bool:
        """Returns whether the window's frames and sound came whole. Its carry comes too, if it can."""
        files = self._files_needed(number, old)
        if not all(artifact and self._download(artifact, path) for path, artifact in files.items()):
            return False
        has_carry = "carry" in old and self._download(old["carry"], self.encoder.workspace.carry(number))
        return bool(files) or has_carry

    def _files_needed(self, number: int, old: OldWindow) -> dict[Path, Artifact | None]:
        encoder = self.encoder
        if not encoder.plan.window(number).played:
            return {}
        segment = old.get("stream") or old.get("unlisted")
        piece = old.get("piece") or (segment if encoder.format == "mp4" else None)
        files = {encoder.piece(number): piece}
        if encoder.is_streamed(number):
            files.setdefault(encoder.segment(number), segment)
        if piece and piece.facts.get("has_sound"):
            files[encoder.workspace.sound(number)] = old.get("sound")
        return files

    def _download(self, artifact: Artifact, path: Path) -> bool:
        try:
            self.fetching.download(self.fetching.look_up([artifact])[artifact.key], path)
        except NotFound:
            path.unlink(missing_ok=True)
            return False
        return True


def _by_fingerprint(artifacts: Sequence[Artifact]) -> dict[str, OldWindow]:
    """Of windows that are alike, the first serves. The artifacts are in the order of their windows."""
    first_window: dict[str, int] = {}
    found: dict[str, dict[Role, Artifact]] = defaultdict(dict)
    for artifact in artifacts:
        fingerprint = artifact.facts["fingerprint"]
        if first_window.setdefault(fingerprint, artifact.part) == artifact.part:
            found[fingerprint][artifact.role] = artifact
    return dict(found)
