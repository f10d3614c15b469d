"""The objects that a job refers to.

input            a file that it starts from
lora             a file of a LoRA that it uses
preview          the latest picture of the render in progress
journal          a chunk of denoiser outputs, from call `position` on
carry            what the next window needs of this one
stream           a finished window as a segment of the HLS stream; for MP4 it is the piece as well
unlisted         such a segment, while one that comes before it is not yet stored
piece, sound     a finished window, from which an output is assembled
output, poster   what is published
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sqlalchemy import delete, select

from farm.server.db import Tx, as_json
from farm.server.db.schema import artifacts as table

Role = Literal[
    "input", "lora", "preview", "journal", "carry", "stream", "unlisted", "piece", "sound", "output", "poster"
]
SEGMENT_ROLES: list[Role] = ["carry", "stream", "unlisted", "piece", "sound"]
STREAM_ROLES: list[Role] = ["stream", "unlisted"]


@dataclass(frozen=True)
class Artifact:
    role: Role
    part: int
    """The number of its window, or of its output. The column has this name from before jobs had parts."""
    key: str
    facts: dict[str, Any] = field(default_factory=dict)
    position: int = 0


def add(tx: Tx, job_id: str, artifacts: Sequence[Artifact]) -> None:
    add_many(tx, [(job_id, artifact) for artifact in artifacts])


def add_many(tx: Tx, held: Sequence[tuple[str, Artifact]]) -> None:
    """Add artifacts, each given with its job's id. They go as JSON: a batch's are too many for parameters."""
    if held:
        tx.run(
            "INSERT INTO artifacts SELECT * FROM json_populate_recordset(NULL::artifacts, %(rows)s)",
            rows=as_json([vars(artifact) | {"job_id": job_id} for job_id, artifact in held]),
        )


def drop(tx: Tx, job_id: str, roles: list[Role], *, windows: range | None = None, position: int | None = None) -> int:
    """Let go of a job's objects. Returns how many."""
    statement = delete(table).where(table.c.job_id == job_id, table.c.role.in_(roles))
    if windows is not None:
        statement = statement.where(table.c.part >= windows.start, table.c.part < windows.stop)
    if position is not None:
        statement = statement.where(table.c.position == position)
    return tx.run(statement)


def of(tx: Tx, job_id: str, roles: list[Role], number: int | None = None) -> list[Artifact]:
    """A job's artifacts in order: all of them, or those of one window or output."""
    statement = select(table).where(table.c.job_id == job_id, table.c.role.in_(roles))
    if number is not None:
        statement = statement.where(table.c.part == number)
    return tx.all(Artifact, statement.order_by(table.c.part, table.c.position))


def of_jobs(tx: Tx, job_ids: Sequence[str], roles: list[Role]) -> dict[str, list[Artifact]]:
    """The artifacts of each of some jobs."""
    found: dict[str, list[Artifact]] = {job_id: [] for job_id in job_ids}
    for row in tx.all(dict, select(table).where(table.c.job_id.in_(job_ids), table.c.role.in_(roles))):
        job_id = row.pop("job_id")
        found[job_id].append(Artifact(**row))
    return found
