"""A window's fingerprint is a hash of all that shapes it. Two windows with the same one come out the same."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from farm.server.jobs import checkpoints
from farm.spec.plan import Plan
from farm.spec.request import JobRequest
from farm_worker.supervisor.attempt.transfers import Transfers

PLANNED_FIELDS = {"prompt", "negative_prompt", "scenes", "seconds", "num_frames", "seed", "n", "inputs"}
"""A request's fields that shape a window only through the plan."""
IDLE_FIELDS = {"name", "gpus", "reuse", "previews", "priority", "deadline_seconds", "metadata", "webhook"}
"""Those that shape no window. Any other field counts, and so does one that is added later."""


def of_part(
    transfers: Transfers, request: JobRequest, plan: Plan, part: range, model_fingerprint: str
) -> dict[int, str]:
    """By window. The job must have its copy of every input that the part needs."""
    held = transfers.write(checkpoints.held, ["input", "lora"]) if request.sources or request.loras else []
    inputs = [artifact for artifact in held if artifact.role == "input"]
    stored = transfers.look_up(inputs)
    contents = {artifact.facts["name"]: stored[artifact.key].sha256 or artifact.key for artifact in inputs}
    loras = [artifact.facts for artifact in held if artifact.role == "lora"]
    settings = request.model_dump(mode="json", exclude=PLANNED_FIELDS | IDLE_FIELDS, exclude_defaults=True)
    job = _hash([model_fingerprint, loras, settings])
    fingerprints: dict[int, str] = {}
    for number in part:
        before = job if plan.window(number).opens_shot else fingerprints[number - 1]
        fingerprints[number] = _hash([before, *_own_facts(request, plan, number, contents)])
    return fingerprints


def _own_facts(request: JobRequest, plan: Plan, number: int, contents: Mapping[str, str]) -> list[Any]:
    """They leave out the window's place in the video, so that it may move. Inputs count by their `contents`."""
    window = plan.window(number)
    return [
        window.prompt,
        request.negative_prompt if window.negative_prompt is None else window.negative_prompt,
        plan.seed_of(number),
        window.frames,
        window.overlap,
        len(window.fresh),
        window.opens_scene,
        plan.picks(window),
        contents.get(window.opening or ""),
        {name: contents.get(source) for name, source in window.inputs.items()},
        window.source and [window.source.start, window.source.stop, window.played.start, window.ahead],
    ]


def _hash(facts: Sequence[Any]) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
