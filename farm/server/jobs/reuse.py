"""What a submission learns from the job that it reuses: how much is left to render, and where scenes rejoin it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

from sqlalchemy import bindparam, select

from farm.server.db import Tx
from farm.server.db.schema import jobs
from farm.server.jobs import artifacts, fingerprints, inline_files
from farm.server.jobs.artifacts import SEGMENT_ROLES, Artifact
from farm.server.jobs.fingerprints import Fingerprints, Ingredients
from farm.server.storage import ledger
from farm.spec.card import Card
from farm.spec.plan import make_plan
from farm.spec.request import JobRequest, rejoin_name
from farm.spec.values import refused

LEAST_SHARE = 1e-6
"""A job with no work at all would count as one whose cost is unknown."""
EARLIER = select(jobs.c.id, jobs.c.model, jobs.c.request, jobs.c.edition.label("model_fingerprint")).where(
    jobs.c.id == bindparam("id")
)
LOCK_EARLIER = EARLIER.with_for_update(read=True)
"""The lock keeps its carries until the new job refers to them."""


@dataclass(frozen=True)
class _EarlierJob:
    id: str
    model: str
    request: dict[str, Any]
    model_fingerprint: str | None


def share_to_render(tx: Tx, request: JobRequest, card: Card | None, held: Sequence[Artifact]) -> float:
    """How much of a request's work the job that it reuses has not stored. `held` are its inputs and LoRAs.

    What only a worker can read counts as changed: a URL, and a video that is filtered or redrawn.
    """
    if not request.reuse or card is None or card.filter:
        return 1
    earlier = tx.first(_EarlierJob, EARLIER, id=request.reuse)
    if earlier is None or not (earlier.model_fingerprint or "").startswith(card.revision):
        return 1
    if not (request.width or request.height):  # it follows a picture, which is the same or changes its window
        request = request.model_copy(update={side: earlier.request.get(side) for side in ("width", "height")})
    plan = make_plan(request, card)
    ingredients = Ingredients(earlier.model_fingerprint or "", held, _contents(tx, request, held))
    wanted = Fingerprints(request, plan, ingredients)
    offered = {window.facts.get("fingerprint") for window in artifacts.of(tx, earlier.id, SEGMENT_ROLES)}
    left = sum(plan.passes(dropwhile(lambda number: wanted.of(number) in offered, shot)) for shot in plan.shots)
    return max(LEAST_SHARE, left / plan.passes(range(plan.total_windows)))


def _contents(tx: Tx, request: JobRequest, held: Sequence[Artifact]) -> dict[str, str]:
    """The data URLs of a request that is only estimated have not become files."""
    contents = fingerprints.contents_of(held, ledger.look_up(tx, [artifact.key for artifact in held]))
    for name, source in request.sources.items():
        if source.startswith("data:"):
            contents[name] = hashlib.sha256(inline_files.decode(name, source).read()).hexdigest()
    return contents


def rejoined_carries(tx: Tx, request: JobRequest, card: Card | None) -> list[Artifact]:
    """For each scene that rejoins, the frames from which the next went on in the reused job, as an input."""
    bound = []
    for index, scene in enumerate(request.scenes or []):
        if scene.rejoin:
            carry = _carry_before(tx, request, card, index + 1)
            facts = {"name": rejoin_name(index)} | fingerprints.link_of(carry)
            bound.append(Artifact("input", 0, carry.key, facts, position=len(request.sources) + index))
    return bound


def _carry_before(tx: Tx, request: JobRequest, card: Card | None, scene: int) -> Artifact:
    """The reused job's scene is known by its prompt, since others may have been added or removed."""
    assert request.scenes
    param = rejoin_name(scene - 1)
    if not request.reuse:
        raise refused(param, "Give `reuse`, the job to rejoin, or leave this out.")
    earlier = tx.first(_EarlierJob, LOCK_EARLIER, id=request.reuse)
    if earlier is None or card is None or earlier.model != request.model:
        raise refused(param, f"The reused job wasn't rendered by {request.model}. Leave it out.")
    earlier_request = JobRequest.read(earlier.request)
    alike = [
        index
        for index, old in enumerate(earlier_request.scenes or [])
        if index and not old.starts_afresh and old.prompt == request.scenes[scene].prompt
    ]
    if not alike:
        raise refused(param, "No scene of the reused job carries on with the next scene's prompt. Leave it out.")
    nearest = min(alike, key=lambda index: abs(index - scene))
    windows = make_plan(earlier_request, card).windows
    scene_starts = [number for number, window in enumerate(windows) if window.opens_scene]
    carries = artifacts.of(tx, earlier.id, ["carry"], scene_starts[nearest] - 1)
    if not carries:
        raise refused(param, "The reused job has not rendered that far. Wait for it, or leave this out.")
    return carries[0]
