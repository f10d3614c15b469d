"""One call of a denoiser, as plain data: it can be stacked, journalled or sent to another process."""

from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

PLAIN = (bool, int, float, str, type(None))
"""The values, besides tensors, that a call can't change."""


@dataclass(frozen=True)
class Denoiser:
    """Names one of a model's denoisers. An executor has the module itself."""

    name: str
    class_name: str
    parameter_names: tuple[str, ...]
    device_type: str


@dataclass(frozen=True)
class Position:
    """Where a render is in its steps.

    One that makes long video by itself runs through them several times.
    """

    run: int = 0
    step: int = 0
    steps: int = 0


@dataclass(frozen=True)
class Call:
    denoiser: Denoiser
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None
    position: Position
    ordinal: int
    """How many calls of this size came before it in its step.

    With guidance, the second call has 1.
    """

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached properties out of a pickle."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def with_arguments(self, **changed: Any) -> Self:
        return replace(self, kwargs=self.kwargs | changed)

    def with_leaves(self, leaves: list[Any]) -> Self:
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return replace(self, args=args, kwargs=kwargs)

    @cached_property
    def _flattened(self) -> tuple[list[Any], pytree.TreeSpec]:
        return pytree.tree_flatten((self.args, self.kwargs))

    @property
    def leaves(self) -> list[Any]:
        return self._flattened[0]

    @property
    def structure(self) -> pytree.TreeSpec:
        return self._flattened[1]

    @cached_property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    @cached_property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(tensor.shape for tensor in self.tensors)

    @property
    def rows(self) -> int:
        """The batch size of its first tensor, or 0 if it has none."""
        return self.shapes[0][0] if self.shapes and self.shapes[0] else 0

    @property
    def size(self) -> Hashable:
        """What its cost mostly depends on: the denoiser, and the shape of the latents."""
        return self.denoiser.name, self.shapes[:1]

    @cached_property
    def layout(self) -> Hashable:
        """Everything but its tensors' values. Calls of one layout run the same kernels."""
        leaves = tuple(map(_layout_of, self.leaves))
        return self.denoiser.name, self.autocast, pytree.treespec_pprint(self.structure), leaves

    @property
    def is_plain(self) -> bool:
        """Whether it holds only tensors and plain values.

        The call could change anything else, such as a cache.
        """
        return all(isinstance(leaf, (torch.Tensor, *PLAIN)) for leaf in self.leaves)

    @property
    def timestep(self) -> Any:
        positional = dict(zip(self.denoiser.parameter_names, self.args, strict=False))
        return (positional | self.kwargs).get("timestep")


def _layout_of(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype
    return leaf if isinstance(leaf, PLAIN) else type(leaf).__name__
