"""Stores what an attempt makes: chunks of its journal, finished parts, and its outputs."""

from pathlib import Path

from farm.server.jobs import checkpoints
from farm.server.jobs.artifacts import Artifact
from farm.spec.job import Media
from farm_worker.media.outputs import Encoder
from farm_worker.protocol import Journalled
from farm_worker.supervisor.attempt.transfers import Transfers


def store_chunk(transfers: Transfers, path: Path, report: Journalled) -> None:
    chunk = transfers.upload(path, "journal", report.part, {}, position=report.first_call)
    transfers.write(checkpoints.commit_chunk, chunk, report.calls)


def store_part(transfers: Transfers, encoder: Encoder, part: int) -> None:
    """Upload an encoded part's files, and commit them together."""
    segment = []
    if encoder.plan.window(part).played:
        segment += _upload_frames(transfers, encoder, part)
    sound = encoder.workspace.sound(part)
    if sound.exists():
        segment.append(transfers.upload(sound, "sound", part, {}))
    carry = encoder.workspace.carry(part)
    if carry.exists():
        segment.append(transfers.upload(carry, "carry", part, {}))
    transfers.write(checkpoints.commit_segment, segment)
    carry.unlink(missing_ok=True)


def _upload_frames(transfers: Transfers, encoder: Encoder, part: int) -> list[Artifact]:
    """A part's piece and its segment of the stream. For MP4 those are one file."""
    if not encoder.is_streamed(part):
        return [transfers.upload(encoder.piece(part), "piece", part, {})]
    frames = len(encoder.plan.window(part).played)
    most_frames = max(len(window.played) for window in encoder.plan.windows)
    facts = {
        "seconds": float(frames / encoder.rate),
        "longest": float(most_frames / encoder.rate),
        "continuous": True,
    }
    uploaded = [transfers.upload(encoder.segment(part), "stream", part, facts, "video/mp2t")]
    if encoder.piece(part) != encoder.segment(part):
        uploaded.append(transfers.upload(encoder.piece(part), "piece", part, {}))
    return uploaded


def upload_output(
    transfers: Transfers,
    output: int,
    path: Path,
    media: Media,
    poster: Path | None,
) -> list[Artifact]:
    """Upload an assembled output and its poster. They are committed when the job succeeds."""
    uploaded = [transfers.upload(path, "output", output, media.model_dump(), media.content_type)]
    if poster:
        uploaded.append(transfers.upload(poster, "poster", output, {}, "image/jpeg"))
    path.unlink()
    return uploaded
