"""Runs one rank's share of a call, and turns whatever goes wrong on any rank into one error on all."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
from torch.nn import Module

from farm_worker import blame
from farm_worker.calls.approximation import AttentionTally, Mean
from farm_worker.calls.call import Call
from farm_worker.calls.executor import Launched
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.sequence import attention, hooks, plan, scope, transports
from farm_worker.speed.sequence.errors import SplitFailed
from farm_worker.speed.sequence.group import Alone, Group
from farm_worker.speed.sequence.scope import Scope
from farm_worker.speed.sparse import scope as sparse_scope

MOST_REMEMBERED = 1024


@dataclass(frozen=True)
class Split:
    """What the owner of a call tells all its ranks, so that they run it alike."""

    recipe: Recipe
    """The job's, less what its owner's verdicts drop."""
    size: int
    is_checked: bool = False
    """Rank 0 also runs the call unsplit, and compares."""


class SplitLauncher:
    """Splits the calls of one denoiser."""

    def __init__(self, denoiser: Module, blocks: Mapping[str, Module]) -> None:
        self._denoiser = denoiser
        self._cuts = plan.cuts_of(denoiser)
        self._blocks = blocks
        self._warm: set[Hashable] = set()
        """The kinds of call that have run here, and so have nothing left to compile."""

    def suits(self, call: Call, recipe: Recipe, size: int) -> bool:
        """Whether that many ranks can share the call.

        Splitting rounds differently, so the recipe must be verified. A block cache would hold only one rank's share.
        """
        if size < 2 or not (self._cuts and recipe.verifies) or recipe.block_cache:
            return False
        if not (call.tensors and call.is_plain and transports.runs_on(call.denoiser.device_type)):
            return False
        return plan.has_enough_tokens(self._cuts, call, size)

    def launch(
        self,
        call: Call,
        recipe: Recipe,
        group: Group | Alone,
        take_form: Callable[[], None] | None,
        launch: Callable[[], Launched],
    ) -> Launched:
        """`take_form` puts the model into the recipe's form, if it isn't in it. `launch` runs the whole call."""
        is_sparse = recipe.sparse_attention and sparse_scope.grid_of(call, self._denoiser) is not None
        kind = (call.layout, recipe, group.size, group.rank, is_sparse)
        may_take_long = take_form is not None or kind not in self._warm
        try:
            with group.busy() if may_take_long else nullcontext():
                if take_form:
                    take_form()
                launched = self._run_share(Scope(group, recipe), launch)
        except (SplitFailed, torch.AcceleratorError):
            group.close()
            raise
        except Exception as error:  # the job boundary: if the fault is the job's, the unsplit call shows it
            cause = f"Rank {group.rank} failed. {blame.describe(error)}"
            group.close(cause)
            raise SplitFailed(cause, None if blame.is_out_of_memory(error) else error) from error
        except BaseException:
            group.close()
            raise
        if len(self._warm) >= MOST_REMEMBERED:
            self._warm.clear()
        self._warm.add(kind)
        return launched

    def _run_share(self, state: Scope, launch: Callable[[], Launched]) -> Launched:
        with scope.entered(state), attention.as_backend(), hooks.installed(self._cuts, self._blocks):
            launched = launch()
        own_tally = astuple(launched.attention) if launched.attention else None
        # Past this meeting no rank needs another, so any may leave.
        tallies = state.meet("the end of the call", own_tally)
        return replace(launched, attention=_added(tallies))


def _added(tallies: list[Any]) -> AttentionTally | None:
    if not any(tallies):
        return None
    total = AttentionTally()
    for error, density in filter(None, tallies):
        total.add(AttentionTally(Mean(*error), Mean(*density)))
    return total
