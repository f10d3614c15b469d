"""A helper's first call of each kind is a warm-up, which the owner computes too.

So the job never waits while a helper merges LoRAs or compiles, and the two answers show whether it may be used.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls.call import PLAIN
from farm_worker.engine.helping.messages import unpack
from farm_worker.engine.helping.pool import HelperPool
from farm_worker.engine.helping.remote import RemoteHelper, Reply
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.recipe import Recipe

TOLERANCE = 0.05
"""Relative L2. Two compilations' half-precision rounding stays well under it; another prompt is far beyond."""
COARSE_TOLERANCE = 0.2
"""FP8 and sparse attention magnify a difference in rounding."""


class _WarmUp(NamedTuple):
    kind: Hashable
    reply: Reply
    wanted: Any


class WarmUps:
    def __init__(self, pool: HelperPool, recipe: Recipe) -> None:
        self._pool = pool
        self._tolerance = _tolerance_of(recipe)
        self._open: dict[RemoteHelper, _WarmUp] = {}

    def due(self, kind: Hashable) -> list[RemoteHelper]:
        """The helpers that could be given a warm-up on that kind of call now."""
        untried = [helper for helper in self._pool.helpers if kind not in helper.passed]
        return [helper for helper in untried if helper.is_free and helper not in self._open]

    def expect(self, kind: Hashable, replies: dict[RemoteHelper, Reply], output: Any) -> None:
        wanted = pytree.tree_map_only(torch.Tensor, torch.clone, output)  # pipelines change outputs in place
        for helper, reply in replies.items():
            self._open[helper] = _WarmUp(kind, reply, wanted)

    def wait(self, seconds: float, pulse: Callable[[], None]) -> None:
        """Give the open warm-ups that long, all together."""
        share = seconds / max(1, len(self._open))
        for warm_up in self._open.values():
            warm_up.reply.wait(share, pulse)

    def judge(self) -> None:
        """Pass or send away each helper whose answer has come."""
        for helper, warm_up in list(self._open.items()):
            if helper.is_gone:
                del self._open[helper]
            elif (done := warm_up.reply.done) and done.output:
                del self._open[helper]
                if _agree(unpack(done.output), warm_up.wanted, self._tolerance):
                    helper.passed.add(warm_up.kind)
                else:
                    self._pool.dismiss(helper, "Its answer differed from the job's own GPU's.", lasting=True)


def _tolerance_of(recipe: Recipe) -> float:
    if not recipe.verifies:  # it is the stock path itself
        return 0
    return COARSE_TOLERANCE if recipe.fp8_linear or recipe.sparse_attention else TOLERANCE


def _agree(found: Any, wanted: Any, tolerance: float) -> bool:
    found_leaves, found_structure = pytree.tree_flatten(found)
    wanted_leaves, wanted_structure = pytree.tree_flatten(wanted)
    if found_structure != wanted_structure:
        return False
    return all(_leaves_agree(*pair, tolerance) for pair in zip(found_leaves, wanted_leaves, strict=True))


def _leaves_agree(found: Any, wanted: Any, tolerance: float) -> bool:
    if not (isinstance(found, torch.Tensor) and isinstance(wanted, torch.Tensor)):
        return isinstance(found, PLAIN) and isinstance(wanted, PLAIN) and found == wanted
    if found.shape != wanted.shape or found.dtype != wanted.dtype or found.device != wanted.device:
        return False
    return relative_l2(found, wanted) <= tolerance if tolerance else torch.equal(found, wanted)
