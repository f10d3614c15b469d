"""Stores what an attempt makes: chunks of its journal, finished windows, and its outputs."""

from dataclasses import replace
from pathlib import Path

from farm.server.jobs import checkpoints
from farm.server.jobs.artifacts import Artifact, Role
from farm.server.jobs.fingerprints import Fingerprints
from farm.spec.job import Media
from farm_worker.media.outputs import Encoder
from farm_worker.protocol import Journalled
from farm_worker.supervisor.attempt.transfers import Transfers


def store_chunk(transfers: Transfers, path: Path, report: Journalled) -> None:
    chunk = transfers.upload(path, "journal", report.window, {}, position=report.first_call)
    transfers.write(checkpoints.commit_chunk, chunk, report.calls)


def store_window(
    transfers: Transfers, encoder: Encoder, number: int, fingerprints: Fingerprints, *, reused: bool
) -> None:
    """Upload an encoded window's files, and commit them together."""
    segment = []
    if encoder.plan.window(number).played:
        segment += _upload_frames(transfers, encoder, number)
    sound = encoder.workspace.sound(number)
    if sound.exists():
        segment.append(transfers.upload(sound, "sound", number, {}))
    carry = encoder.workspace.carry(number)
    if carry.exists():
        segment.append(transfers.upload(carry, "carry", number, {}))
    for_reuse = fingerprints.facts_of(number) | {"has_sound": sound.exists(), "reused": reused}
    segment = [replace(artifact, facts=artifact.facts | for_reuse) for artifact in segment]
    transfers.write(checkpoints.commit_segment, segment)


def _upload_frames(transfers: Transfers, encoder: Encoder, number: int) -> list[Artifact]:
    """A window's piece and its segment of the stream. For MP4 those are one file."""
    if not encoder.is_streamed(number):
        return [transfers.upload(encoder.piece(number), "piece", number, {})]
    plan = encoder.plan
    most_frames = max(len(window.played) for window in plan.windows)
    facts = {
        "seconds": float(len(plan.window(number).played) / encoder.rate),
        "longest": float(most_frames / encoder.rate),
        "place": sum(bool(window.played) for window in plan.windows[:number]),
        "continuous": True,
    }
    has_cuts = len(plan.shots) > plan.outputs
    role: Role = "unlisted" if has_cuts else "stream"
    uploaded = [transfers.upload(encoder.segment(number), role, number, facts, "video/mp2t")]
    if encoder.piece(number) != encoder.segment(number):
        uploaded.append(transfers.upload(encoder.piece(number), "piece", number, {}))
    return uploaded


def upload_output(
    transfers: Transfers,
    output: int,
    path: Path,
    media: Media,
    poster: Path | None,
    cuts: list[float] | None,
) -> list[Artifact]:
    """Upload an assembled output and its poster. They are committed when the job succeeds."""
    facts = media.model_dump() if cuts is None else media.model_dump() | {"cuts": cuts}
    uploaded = [transfers.upload(path, "output", output, facts, media.content_type)]
    if poster:
        uploaded.append(transfers.upload(poster, "poster", output, {}, "image/jpeg"))
    path.unlink()
    return uploaded
