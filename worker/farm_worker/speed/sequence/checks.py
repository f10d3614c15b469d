"""Compares the first split call of each kind with an unsplit one, on the user's weights, and keeps the verdict."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from farm.spec.verdicts import Phase
from farm_worker import blame
from farm_worker.calls.call import Call
from farm_worker.calls.executor import Launched
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.sequence.errors import SplitFailed
from farm_worker.speed.sequence.launcher import Split
from farm_worker.speed.verifying import ladder
from farm_worker.speed.verifying.trials import HALF_TOLERANCE, Trial, Trials, Work
from farm_worker.speed.verifying.verifier import Case, Verifier, are_plausible, size_class_of

SPEED_UP = "split_tokens"
PHASE: Phase = "early"
"""A wrong plan is wrong at every step, so one call is checked, whichever it is."""


class SplitChecks:
    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier

    def has_failed(self, call: Call, recipe: Recipe) -> bool:
        case = _case_of(call, recipe)
        return not (self._verifier.is_due(case, PHASE) or self._verifier.vetted(case).split_tokens)

    def plan(self, call: Call, recipe: Recipe, size: int) -> Split | None:
        if self.has_failed(call, recipe):
            return None
        is_due = self._verifier.is_due(_case_of(call, recipe), PHASE)
        if is_due and not are_plausible(call.tensors[0]):
            return None
        return Split(recipe, size, is_checked=is_due)

    def launch_and_check(self, call: Call, recipe: Recipe, launch: Callable[[], Launched], work: Work) -> Launched:
        """Return the unsplit output, whatever the verdict."""
        started = time.monotonic()
        try:
            found = launch().output()
        except SplitFailed as failure:
            if error := failure.own_error:
                Trials(work, recipe, self._verifier.pulse)  # if this raises too, the fault was the job's
                self._record(call, recipe, Trial(math.inf, HALF_TOLERANCE, blame.describe(error)), started)
            raise
        trials = Trials(work, recipe, self._verifier.pulse)
        if trials.can_judge:
            self._record(call, recipe, trials.judge(found, recipe), started)
        return Launched.done(trials.wanted, compiled=recipe.compiled)

    def _record(self, call: Call, recipe: Recipe, trial: Trial, started: float) -> None:
        check = ladder.check_of(SPEED_UP, trial)
        self._verifier.record(_case_of(call, recipe), [check], [PHASE], time.monotonic() - started)


def _case_of(call: Call, recipe: Recipe) -> Case:
    """LoRAs are left out: they act on each token alone, so they can't make a plan wrong."""
    split = replace(recipe.without_loras, split_tokens=True)
    speed_ups = (*split.denoiser_speed_ups, SPEED_UP)
    return Case(call.denoiser.name, split, speed_ups, size_class_of(call.tensors[0]), _kind_of(call))


def _kind_of(call: Call) -> str:
    """What decides whether a plan is right for a call: which tensors it has, their axes, and its switches."""
    arguments = dict(zip(call.denoiser.parameter_names, call.args, strict=False)) | call.kwargs
    kinds = {name: sorted(set(map(_kind_of_leaf, pytree.tree_leaves(value)))) for name, value in arguments.items()}
    return repr(sorted(kinds.items()))


def _kind_of_leaf(leaf: Any) -> str:
    if isinstance(leaf, Tensor):
        return f"{leaf.ndim} axes, {sum(side > 1 for side in leaf.shape[1:])} long"
    return repr(leaf) if isinstance(leaf, bool | str) else type(leaf).__name__
