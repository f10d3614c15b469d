"""Finds where an attempt can go on from, and fetches what earlier attempts stored. Damaged work is dropped."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import structlog

from farm.server.jobs import checkpoints
from farm.server.jobs.artifacts import SEGMENT_ROLES, Artifact
from farm.server.storage.ledger import StoredObject
from farm.spec.errors import NotFound
from farm.spec.plan import Plan
from farm_worker.blame import Rewound
from farm_worker.media.outputs import Encoder
from farm_worker.protocol import Workspace
from farm_worker.supervisor.attempt.transfers import Transfers

log = structlog.get_logger()


def restore(transfers: Transfers, earlier: Sequence[Artifact], plan: Plan, workspace: Workspace) -> int:
    """Fetch the carry and the journal to go on from. Returns the first part to render: `plan.parts` if none is left.

    Finished parts are checked only by size here. A job that gives way often would otherwise
    read them at every turn.
    """
    segments = [artifact for artifact in earlier if artifact.role in SEGMENT_ROLES]
    stored = transfers.look_up(earlier)
    finished = 1 + max((artifact.part for artifact in segments), default=-1)

    first = _first_damaged_part(transfers, segments, stored, default=finished)
    carries = {artifact.part: stored[artifact.key] for artifact in segments if artifact.role == "carry"}
    while first % len(plan.windows):  # the first window of an output needs no carry
        carry = carries.get(first - 1)
        if carry and _fetch_carry(transfers, carry, workspace.carry(first - 1)):
            break
        first -= 1

    if first < finished:
        rewind(transfers, first)
        return first
    for chunk in earlier:
        if chunk.role == "journal" and chunk.part == first:
            try:
                transfers.download(stored[chunk.key], workspace.replay(chunk.position))
            except NotFound:
                break  # the calls from here on are computed again
    return first


def fetch_finished_parts(
    transfers: Transfers,
    earlier: Sequence[Artifact],
    first_part: int,
    encoder: Encoder,
) -> None:
    """Fetch what the outputs need of the parts before `first_part`. Raises `Rewound` at the first that is damaged."""
    stored = transfers.look_up(earlier)
    for artifact in earlier:
        path = _path_for_assembly(artifact, encoder)
        if path is None or artifact.part >= first_part:
            continue
        try:
            transfers.download(stored[artifact.key], path)
        except NotFound:
            raise render_again(transfers, artifact.part) from None


def render_again(transfers: Transfers, part: int) -> Rewound:
    """Drop the work from a damaged part on. Returns the error that ends this attempt."""
    rewind(transfers, part)
    return Rewound(f"The bucket's copy of part {part} was damaged, so the job goes on from there.")


def rewind(transfers: Transfers, part: int) -> None:
    transfers.write(checkpoints.rewind, part)
    log.warning("stored_work_dropped", from_part=part)


def _first_damaged_part(
    transfers: Transfers, segments: Sequence[Artifact], stored: dict[str, StoredObject], default: int
) -> int:
    needed = [artifact for artifact in segments if artifact.role != "carry"]
    if not needed:
        return default
    damaged = transfers.find_damaged([stored[artifact.key] for artifact in needed])
    return min((artifact.part for artifact in needed if artifact.key in damaged), default=default)


def _fetch_carry(transfers: Transfers, carry: StoredObject, path: Path) -> bool:
    """Returns whether it came whole. One with no recorded hash is judged by its own checksums."""
    try:
        transfers.download(carry, path)
    except NotFound:
        return False
    return carry.sha256 is not None or _is_whole_zip(path)


def _is_whole_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError):
        return False


def _path_for_assembly(artifact: Artifact, encoder: Encoder) -> Path | None:
    """Where the encoder looks for an artifact, if outputs are assembled from it."""
    if artifact.role == "piece" or (artifact.role == "stream" and encoder.format == "mp4"):
        return encoder.piece(artifact.part)
    if artifact.role == "sound":
        return encoder.workspace.sound(artifact.part)
    return None
