"""The objects that a job refers to.

input            a file that it starts from
lora             a file of a LoRA that it uses
preview          the latest picture of the render in progress
journal          a chunk of denoiser outputs, from call `position` on
carry            what the next window needs of this one
stream           a finished window as a segment of the HLS stream; for MP4 it is the piece as well
piece, sound     a finished part, from which an output is assembled
output, poster   what is published
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from farm.server.db import Tx, as_json

Role = Literal["input", "lora", "preview", "journal", "carry", "stream", "piece", "sound", "output", "poster"]
SEGMENT_ROLES: list[Role] = ["carry", "stream", "piece", "sound"]


@dataclass(frozen=True)
class Artifact:
    role: Role
    part: int
    key: str
    facts: dict[str, Any] = field(default_factory=dict)
    position: int = 0


def add(tx: Tx, job_id: str, artifacts: Sequence[Artifact]) -> None:
    add_many(tx, [(job_id, artifact) for artifact in artifacts])


def add_many(tx: Tx, held: Sequence[tuple[str, Artifact]]) -> None:
    if held:
        tx.run(
            "INSERT INTO artifacts SELECT * FROM json_populate_recordset(NULL::artifacts, %(rows)s)",
            rows=as_json([vars(artifact) | {"job_id": job_id} for job_id, artifact in held]),
        )


def drop(tx: Tx, job_id: str, roles: list[Role], *, from_part: int = 0, position: int | None = None) -> int:
    """Let go of a job's objects. Returns how many."""
    return tx.run(
        """DELETE FROM artifacts WHERE job_id = %(job)s AND role = ANY(%(roles)s)
           AND part >= %(part)s AND position = coalesce(%(position)s, position)""",
        job=job_id,
        roles=roles,
        part=from_part,
        position=position,
    )


def of(tx: Tx, job_id: str, roles: list[Role], part: int | None = None) -> list[Artifact]:
    rows = tx.all(
        """SELECT role, part, position, key, facts FROM artifacts
           WHERE job_id = %(job)s AND role = ANY(%(roles)s) AND part = coalesce(%(part)s, part)
           ORDER BY part, position""",
        job=job_id,
        roles=roles,
        part=part,
    )
    return [Artifact(**row) for row in rows]
