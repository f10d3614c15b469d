"""Runs one piece of work by several recipes, and measures how far each result is from the stock one."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from farm_worker import blame
from farm_worker.calls.device import raise_if_device_error
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.regions import SPEED_ERRORS

SINGLE_TOLERANCE = 0.005
HALF_TOLERANCE = 0.02
FP8_TOLERANCE = 0.1
"""Relative L2, by the narrowest numbers that a recipe computes in."""
MOST_HALF_TOLERANCE = 0.06
NOISE_MARGIN = 3
"""A model whose own rounding is loud may be off by this many times that, up to `MOST_HALF_TOLERANCE`."""
HALF_ROUNDING = 2**-8


@dataclass(frozen=True)
class Work:
    """A call or a decode that can be done again and again."""

    run: Callable[[Recipe, Any], Any]
    """Takes a recipe and the arguments."""
    arguments: Any
    """Nested tuples, lists and dicts, whose first tensor is the latents."""
    in_single_precision: bool
    blocks: Mapping[str, str]
    """The class of each block, by its name, if single blocks can do without a speed-up."""


@dataclass(frozen=True)
class Trial:
    error: float
    """Infinite if it raised, or if its result wasn't finite."""
    tolerance: float
    raised: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class Trials:
    """Making one runs the stock recipe. An error there is the job's own, and is raised."""

    def __init__(self, work: Work, stock: Recipe, pulse: Callable[[], None]) -> None:
        self._work = work
        self._stock = stock
        self._pulse = pulse
        self.wanted = self._run(stock, work.arguments)

    @property
    def can_judge(self) -> bool:
        return is_finite(self.wanted)

    def measure(self, recipe: Recipe) -> Trial:
        try:
            found = self._run(recipe, self._work.arguments)
        except SPEED_ERRORS as error:
            raise_if_device_error(error)
            return Trial(math.inf, self._tolerance(recipe, error=0), raised=blame.describe(error))
        return self.judge(found, recipe)

    def judge(self, found: Any, recipe: Recipe) -> Trial:
        """Measure a result that was computed elsewhere."""
        off_by = distance(found, self.wanted)
        return Trial(off_by, self._tolerance(recipe, error=off_by))

    def _tolerance(self, recipe: Recipe, *, error: float) -> float:
        if recipe.fp8_linear or recipe.fp8_attention:
            return FP8_TOLERANCE
        if self._work.in_single_precision:
            return SINGLE_TOLERANCE
        if error <= HALF_TOLERANCE:  # which spares a run
            return HALF_TOLERANCE
        return min(max(HALF_TOLERANCE, NOISE_MARGIN * self._rounding_noise), MOST_HALF_TOLERANCE)

    @cached_property
    def _rounding_noise(self) -> float:
        """How far the stock result moves when the latents are rounded another way."""
        leaves, structure = pytree.tree_flatten(self._work.arguments)
        index = next(index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
        leaves[index] = _rounded_otherwise(leaves[index])
        return distance(self._run(self._stock, pytree.tree_unflatten(leaves, structure)), self.wanted)

    def _run(self, recipe: Recipe, arguments: Any) -> Any:
        """Leave no trace: a run may draw random numbers, or fill a cache that it was given."""
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        own_arguments = pytree.tree_map(_private, arguments)
        try:
            with torch.random.fork_rng(gpus):
                return self._work.run(recipe, own_arguments)
        finally:
            self._pulse()


def distance(found: Any, wanted: Any) -> float:
    """Relative L2, of whichever of the outputs' tensors is furthest off. Infinite if one isn't finite."""
    furthest = 0.0
    for one, other in zip(_tensors_of(found), _tensors_of(wanted), strict=True):
        if one.shape != other.shape or not is_finite(one):
            return math.inf
        furthest = max(furthest, relative_l2(one, other))
    return furthest


def is_finite(output: Any) -> bool:
    return all(tensor.sum(dtype=torch.float32).isfinite() for tensor in _tensors_of(output))


def _tensors_of(output: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)]


def _private(leaf: Any) -> Any:
    """Tensors stay as they are, since a copy with other strides would be compiled for again."""
    return leaf if isinstance(leaf, Tensor) else copy.deepcopy(leaf)


def _rounded_otherwise(latents: Tensor) -> Tensor:
    shares = torch.rand(latents.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return (latents * (1 + HALF_ROUNDING * shares.to(latents.device))).to(latents.dtype)
