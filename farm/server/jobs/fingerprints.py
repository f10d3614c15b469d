"""A window's fingerprint is a hash of all that shapes it. Two windows with the same one come out the same."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from farm.server.jobs.artifacts import Artifact
from farm.server.storage.ledger import StoredObject
from farm.spec.plan import Plan
from farm.spec.request import JobRequest

PLANNED_FIELDS = {
    "prompt", "negative_prompt", "scenes", "seconds", "num_frames", "seed", "n", "inputs", "source_cuts",
}  # fmt: skip
"""A request's fields that shape a window only through the plan."""
IDLE_FIELDS = {"name", "gpus", "reuse", "previews", "priority", "deadline_seconds", "metadata", "webhook"}
"""Those that shape no window. Any other field counts, and so does one that is added later."""

ExcerptHashes = Callable[[int], Mapping[str, str]]
"""For a window, a hash of the frames that it is given of each excerpted input."""


@dataclass(frozen=True)
class Ingredients:
    """What shapes a job's windows, besides its request."""

    model_fingerprint: str
    held: Sequence[Artifact]
    """Its inputs and LoRAs."""
    contents: Mapping[str, str]
    """A hash of each input, by name."""


def contents_of(held: Sequence[Artifact], stored: Mapping[str, StoredObject]) -> dict[str, str]:
    inputs = [artifact for artifact in held if artifact.role == "input"]
    return {artifact.facts["name"]: stored[artifact.key].sha256 or artifact.key for artifact in inputs}


def link_of(carry: Artifact) -> dict[str, Any]:
    """What a job that rejoins a stored window must know of it, to give the next window its fingerprint."""
    facts = carry.facts
    return {"link": facts.get("link") or facts.get("fingerprint"), "settings": facts.get("settings")}


class Fingerprints:
    """Those of one job's windows. Each is worked out when it is first wanted, since excerpts must be decoded."""

    def __init__(
        self,
        request: JobRequest,
        plan: Plan,
        ingredients: Ingredients,
        excerpt_hashes: ExcerptHashes = lambda number: {},
    ) -> None:
        self._request = request
        self._plan = plan
        self._contents = ingredients.contents
        self._excerpt_hashes = excerpt_hashes
        self._rejoined = {held.facts["name"]: held.facts for held in ingredients.held if "link" in held.facts}
        loras = [artifact.facts for artifact in ingredients.held if artifact.role == "lora"]
        settings = request.model_dump(mode="json", exclude=PLANNED_FIELDS | IDLE_FIELDS, exclude_defaults=True)
        self._settings = _hash([ingredients.model_fingerprint, loras, settings])
        self._known: dict[int, str] = {}

    def recall(self, stored: Sequence[Artifact]) -> None:
        """Take those of windows that the job has stored, so that their excerpts aren't decoded again."""
        for artifact in stored:
            if "fingerprint" in artifact.facts:
                self._known[artifact.part] = artifact.facts["fingerprint"]

    def of(self, number: int) -> str:
        first = number
        while self._is_chained(first) and first - 1 not in self._known:
            first -= 1
        for unknown in range(first, number + 1):
            if unknown not in self._known:
                self._known[unknown] = _hash([self._before(unknown), *self._own_facts(unknown)])
        return self._known[number]

    def facts_of(self, number: int) -> dict[str, str]:
        """What to store with a window."""
        facts = {"fingerprint": self.of(number), "settings": self._settings}
        if rejoined := self._plan.window(number).rejoins:
            facts["link"] = self._link(rejoined)
        return facts

    def _is_chained(self, number: int) -> bool:
        return not (self._plan.window(number).opens_shot or self._plan.cross_fades)

    def _before(self, number: int) -> str:
        """A hash of the job's settings, and of all that the window goes on from."""
        window = self._plan.window(number)
        if window.opening and window.opening in self._rejoined:
            return self._link(window.opening)
        if window.opens_shot:
            return self._settings
        if self._is_chained(number):
            return self._known[number - 1]
        return _hash([self._settings, *self._own_facts(number - 1)])

    def _link(self, name: str) -> str:
        """The hash that a rejoin goes on from. With the same settings, later windows get the earlier job's."""
        earlier = self._rejoined[name]
        if earlier["settings"] == self._settings:
            return str(earlier["link"])
        return _hash([self._settings, earlier["link"]])

    def _own_facts(self, number: int) -> list[Any]:
        """List what shapes one window, less its place in the video, so that it may move. Inputs count by content."""
        window = self._plan.window(number)
        excerpts = self._excerpt_hashes(number)
        inputs = {name: excerpts.get(source) or self._contents.get(source) for name, source in window.inputs.items()}
        if window.rejoins:
            inputs["last_image"] = self._link(window.rejoins)
        opening = None if window.opening in self._rejoined else self._contents.get(window.opening or "")
        knows_cuts = self._request.source_cuts is not None
        return [
            window.prompt,
            self._request.negative_prompt if window.negative_prompt is None else window.negative_prompt,
            self._plan.seed_of(number),
            window.frames,
            window.overlap,
            len(window.fresh),
            window.opens_scene,
            self._plan.picks(window),
            opening,
            inputs,
            [str(window.phase), window.ahead, knows_cuts] if window.source else None,
        ]


def _hash(facts: Sequence[Any]) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
