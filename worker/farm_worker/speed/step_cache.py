"""The step cache: on some steps, a job's denoiser calls are answered from its own earlier answers.

Each computed step shows how far the prediction for it would have been off. That corrects the steps just
skipped, improves the next prediction, and moves the next computed step. It all follows from the answers,
which the journal holds, so a resumed job skips the same steps and gets the same values.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from farm_worker.calls.approximation import Mean
from farm_worker.calls.call import Call, Position
from farm_worker.calls.seam import Ask
from farm_worker.speed.readback import start_reading
from farm_worker.speed.step_schedule import StepSchedule, budget

MOST_CORRECTION = 2
"""As a multiple of the prediction's error. A solver can't take much more in one step."""
FADE_STEPS = 1
"""With this many steps to go, a correction is halved. The last steps wipe old errors out by themselves."""
RIDGE = 0.01
"""Latents that leave their line by under a tenth of their movement say little about the denoiser's gain."""
TINY = 1e-30


class _Computed(NamedTuple):
    step: int
    latents: Tensor
    leaves: list[Tensor]
    structure: pytree.TreeSpec

    def with_values(self, values: list[Tensor]) -> Any:
        """An output of the same form."""
        leaves = [value.to(leaf.dtype) for value, leaf in zip(values, self.leaves, strict=True)]
        return pytree.tree_unflatten(leaves, self.structure)


class _Prediction(NamedTuple):
    leaves: list[Tensor]
    """In single precision."""
    swerve: Tensor | None
    """How far the latents are from their own line, if they have the answer's shape."""


@dataclass
class _History:
    """One of the calls that each step makes, such as the one with the negative prompt."""

    computed: deque[_Computed] = field(default_factory=lambda: deque(maxlen=2))
    skipped_steps: list[int] = field(default_factory=list)
    """Those since the last computed one."""

    def predict(self, step: int, latents: Tensor, gain: Tensor | float) -> _Prediction:
        """Follow the line through the last two answers, plus the answer to any swerve, such as a sampler's noise."""
        older, newer = self.computed
        weight = (step - older.step) / (newer.step - older.step)
        leaves = [
            start.float().lerp(end.float(), weight) for start, end in zip(older.leaves, newer.leaves, strict=True)
        ]
        if latents.shape != leaves[0].shape:
            return _Prediction(leaves, None)
        swerve = latents - older.latents.float().lerp(newer.latents.float(), weight)
        leaves[0] += gain * swerve
        return _Prediction(leaves, swerve)

    def reach(self, step: int) -> int:
        """A line's error at a step is this times how sharply the answers bend."""
        older, newer = self.computed
        return (step - older.step) * (step - newer.step)


class _Miss(NamedTuple):
    """How far the prediction for a computed call would have been off."""

    step: int
    read_error: Callable[[], float]
    reach: int
    ended_skip: bool


class StepCache:
    """An interceptor for the calls of one window.

    A step's calls share one gain, since guidance magnifies any difference between their predictions.
    """

    def __init__(self, share: float | None, on_hit: Callable[[], None], errors: Mean) -> None:
        """`errors` gains the relative error at the end of each skip, which is where the prediction is worst."""
        self._share = share
        self._on_hit = on_hit
        self._errors = errors
        self._begin_run(Position())

    def __call__(self, call: Call, ask: Ask) -> Any:
        position = call.position
        if position.step >= position.steps or budget(position.steps, self._share) == position.steps:
            return ask(call)
        if position.run != self._position.run:
            self._begin_run(position)
        elif position != self._position:
            self._begin_step(position)

        history = self._histories[call.size, call.ordinal]
        if position.step < self._schedule.next_step and len(history.computed) == 2:
            return self._skip(call, history)
        output = self._compute(call, ask, history)
        if position.step == position.steps - 1:
            self._read_misses(before_step=position.steps)
        return output

    def _begin_run(self, position: Position) -> None:
        self._position = position
        self._schedule = StepSchedule(position.steps, self._share)
        self._histories: dict[Hashable, _History] = defaultdict(_History)
        self._gain: Tensor | float = 0.0
        """How much the answer changes with the latents, as the last computed step showed."""
        self._gain_terms: list[Tensor] = []
        self._misses: deque[_Miss] = deque()
        self._bends: list[float] = []

    def _begin_step(self, position: Position) -> None:
        if self._gain_terms:
            self._gain = _fitted_gain(torch.stack(self._gain_terms).sum(0))
            self._gain_terms = []
        while self._schedule.next_step < position.step:
            # The step just ended may still be on the GPU, and waiting for it would leave that idle.
            self._read_misses(before_step=self._position.step)
            self._schedule.advance(self._bends)
        self._position = position

    def _read_misses(self, before_step: int) -> None:
        while self._misses and self._misses[0].step < before_step:
            miss = self._misses.popleft()
            error = miss.read_error()
            if not math.isfinite(error):
                continue
            self._bends.append(error / miss.reach)
            if miss.ended_skip:
                self._errors.add(error)

    def _skip(self, call: Call, history: _History) -> Any:
        self._on_hit()
        history.skipped_steps.append(call.position.step)
        prediction = history.predict(call.position.step, call.tensors[0], self._gain)
        return history.computed[-1].with_values(prediction.leaves)

    def _compute(self, call: Call, ask: Ask, history: _History) -> Any:
        output = ask(call)
        leaves, structure = pytree.tree_flatten(output)
        if not (call.is_plain and call.tensors and leaves and all(isinstance(leaf, Tensor) for leaf in leaves)):
            return output
        # Copies, since pipelines change both in place.
        computed = _Computed(call.position.step, call.tensors[0].clone(), [leaf.clone() for leaf in leaves], structure)
        if len(history.computed) == 2:
            misses = self._measure(computed, history)
            if history.skipped_steps:
                output = _corrected(computed, misses, history, steps_after=call.position.steps - 1 - computed.step)
        history.computed.append(computed)
        history.skipped_steps.clear()
        return output

    def _measure(self, computed: _Computed, history: _History) -> list[Tensor]:
        """Compare an answer with the prediction for it, and return the differences."""
        prediction = history.predict(computed.step, computed.latents, self._gain)
        misses = [leaf - predicted for leaf, predicted in zip(computed.leaves, prediction.leaves, strict=True)]
        error = misses[0].norm() / computed.leaves[0].float().norm()
        ended_skip = bool(history.skipped_steps)
        self._misses.append(_Miss(computed.step, start_reading(error), history.reach(computed.step), ended_skip))
        if (swerve := prediction.swerve) is not None:
            off_the_line = misses[0] + self._gain * swerve
            movement = computed.latents.float() - history.computed[-1].latents
            variance = swerve.square().sum() + RIDGE * movement.square().sum()
            self._gain_terms.append(torch.stack([(off_the_line * swerve).sum(), variance, off_the_line.square().sum()]))
        return misses


def _fitted_gain(terms: Tensor) -> Tensor:
    """The least-squares gain, shrunk by the share of the error that it explains, so that a chance fit does no harm."""
    covariance, swerve_variance, error_variance = terms.unbind()
    gain = covariance / swerve_variance.clamp_min(TINY)
    explained = gain * covariance / error_variance.clamp_min(TINY)
    return gain * explained


def _corrected(computed: _Computed, misses: list[Tensor], history: _History, steps_after: int) -> Any:
    """The answer, plus what the skipped steps' predictions now turn out to have lacked.

    A solver adds its answers up, so this brings the latents back to where true answers would have led.
    """
    lacking = sum(map(history.reach, history.skipped_steps)) / history.reach(computed.step)
    weight = min(lacking, MOST_CORRECTION) * steps_after / (steps_after + FADE_STEPS)
    return computed.with_values([leaf + weight * miss for leaf, miss in zip(computed.leaves, misses, strict=True)])
