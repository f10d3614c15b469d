"""Keeps one model's verdicts: when a recipe is due to be verified, and what is left of it afterwards."""

import hashlib
import json
import platform
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.metadata import PackageNotFoundError, version

import torch
from torch import Tensor

from farm.spec.verdicts import Check, Phase, Verdict
from farm_worker.speed import fallback
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.verifying import ladder
from farm_worker.speed.verifying.trials import Trials, Work

LIBRARIES = ("diffusion-farm", "torch", "diffusers", "triton", "fa3-fwd")
LARGEST_LATENT = 1000
"""Real ones stay under 100. One job's absurd latents must not drop a speed-up for everyone."""


@dataclass(frozen=True)
class Case:
    """What one verdict is about."""

    part: str
    recipe: Recipe
    speed_ups: tuple[str, ...]
    """Those of the recipe that act on this part, each after those that it needs."""
    size_class: int
    """Larger latents run other kernels, so each doubling is verified anew."""
    kind_of_call: str = ""
    """For a speed-up that may be right for only some of a model's arguments."""


def size_class_of(latents: Tensor) -> int:
    return latents.shape[1:].numel().bit_length()


def are_plausible(latents: Tensor) -> bool:
    return bool(latents.abs().max() < LARGEST_LATENT)


class Verifier:
    def __init__(
        self,
        revision: str,
        device: torch.device,
        publish: Callable[[Verdict], None],
        note: Callable[[str], None],
        pulse: Callable[[], None],
    ) -> None:
        """`pulse` is called after each run, to show that the engine hasn't hung."""
        self._revision = revision
        self._gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})"
        self._publish = publish
        self._note = note
        self.pulse = pulse
        self._verdicts: dict[str, Verdict] = {}
        self._raised_at: dict[str, float] = {}
        """For each verdict in which a speed-up raised. The cause may pass, as a full disk does, so it expires."""
        self._out_of_memory_at: dict[str, float] = {}

    def learn(self, stored: Iterable[Verdict]) -> None:
        """Take over what other workers found. What raised there may have been that machine's fault."""
        for verdict in stored:
            if not verdict.raised:
                self._verdicts.setdefault(verdict.key, verdict)

    def vetted(self, case: Case) -> Recipe:
        """The case's recipe, less what has been dropped, or less all its speed-ups while they await a verdict."""
        if not self._phases_of(case) and self.is_due(case, "early"):
            return case.recipe.without(*case.speed_ups)
        return self._less_dropped(case)

    def is_due(self, case: Case, phase: Phase) -> bool:
        """Diffusers' block cache keeps state from call to call, which one call more would spoil."""
        if not (case.recipe.verifies and case.speed_ups) or case.recipe.block_cache:
            return False
        if phase in self._phases_of(case):
            return False
        skipped_at = self._out_of_memory_at.get(self._key(case))
        return skipped_at is None or not fallback.is_recent(skipped_at)

    def verify(self, case: Case, phase: Phase, work: Work) -> None:
        """Compare what is left of the recipe with the stock path. Work that the stock path fails on raises."""
        started = time.monotonic()
        recipe = self._less_dropped(case)
        speed_ups = [speed_up for speed_up in case.speed_ups if getattr(recipe, speed_up)]
        if self._phases_of(case) and "merged_loras" in speed_ups:
            speed_ups.remove("merged_loras")  # its rounding doesn't depend on the step, and merging takes seconds
        checks = []
        if speed_ups:
            try:
                trials = Trials(work, recipe.without(*speed_ups), self.pulse)
                if not trials.can_judge:
                    return
                checks = ladder.climb(recipe, speed_ups, trials, work.blocks)
            except torch.OutOfMemoryError:
                self._out_of_memory_at[self._key(case)] = time.monotonic()
                self._note(f"The {case.part}'s speed-ups run unverified at one size: the stock path doesn't fit.")
                return
        self.record(case, checks, [phase], time.monotonic() - started)

    def record(self, case: Case, checks: list[Check], phases: Iterable[Phase] = (), seconds: float = 0) -> None:
        """Add checks to a case's verdict, and publish that if it has changed."""
        earlier = self._find(case) or self._empty_verdict(case)
        by_speed_up = {check.speed_up: check for check in earlier.checks}
        for check in checks:
            by_speed_up[check.speed_up] = _worse(by_speed_up.get(check.speed_up), check)
            if not check.kept or check.blocks:
                self._note(f"{check.title}, in the {case.part}: {check.outcome}")
        verdict = earlier.model_copy(
            update={
                "checks": list(by_speed_up.values()),
                "phases": [*earlier.phases, *phases],
                "seconds": round(earlier.seconds + seconds, 3),
            }
        )
        if verdict == earlier:
            return
        self._verdicts[verdict.key] = verdict
        if verdict.raised:
            self._raised_at.setdefault(verdict.key, time.monotonic())
        self._publish(verdict)

    def _less_dropped(self, case: Case) -> Recipe:
        verdict = self._find(case)
        return ladder.obeying(case.recipe, verdict.checks) if verdict else case.recipe

    def _phases_of(self, case: Case) -> list[Phase]:
        verdict = self._find(case)
        return verdict.phases if verdict else []

    def _find(self, case: Case) -> Verdict | None:
        key = self._key(case)
        if key in self._raised_at and not fallback.is_recent(self._raised_at[key]):
            del self._raised_at[key]
            del self._verdicts[key]
        return self._verdicts.get(key)

    def _key(self, case: Case) -> str:
        return _digest(self._revision, self._gpu, case)

    def _empty_verdict(self, case: Case) -> Verdict:
        in_fp8 = "fp8_linear" in case.speed_ups or "fp8_attention" in case.speed_ups
        return Verdict(
            revision=self._revision,
            gpu=self._gpu,
            libraries=_libraries(),
            part=case.part,
            quality="fast" if in_fp8 else "lossless",
            key=self._key(case),
            checks=[],
            seconds=0,
        )


def _worse(earlier: Check | None, later: Check) -> Check:
    if earlier is None or not later.kept:
        return later
    worse = max(earlier, later, key=lambda check: check.error or 0)
    return worse.model_copy(update={"blocks": later.blocks, "raised": earlier.raised or later.raised})


@lru_cache(1024)
def _digest(revision: str, gpu: str, case: Case) -> str:
    """A LoRA's scale is left out, or each turn of that knob would be verified."""
    recipe = case.recipe
    speed_ups = {speed_up: getattr(recipe, speed_up) for speed_up in case.speed_ups}
    loras = sorted(file.sha256 for file in recipe.loras)
    facts = [revision, gpu, _libraries(), case.part, case.size_class, speed_ups, loras, recipe.attention_backend]
    if case.kind_of_call:
        facts.append(case.kind_of_call)
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


@cache
def _libraries() -> str:
    installed = []
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            installed.append(f"{name} {torch.__version__ if name == 'torch' else version(name)}")
    return ", ".join(installed)
