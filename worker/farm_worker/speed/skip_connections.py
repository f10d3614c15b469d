"""Joins a UNet's skip connections to its pictures in half the time, with the same result.

Torch's quick kernel for `cat` needs contiguous tensors. Channels-last pictures are so once their axes are reordered.
The joins lie between the compiled blocks, out of the rewrites' reach.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

SKIPS = "res_hidden_states_tuple"
"""The argument in which diffusers' up blocks take them."""


def join_quickly(denoiser: Module, compiled_blocks: Collection[Module]) -> None:
    """Do so from now on, whenever the denoiser's pictures are channels-last."""
    for block in getattr(denoiser, "up_blocks", ()):
        if block not in compiled_blocks:
            block.register_forward_pre_hook(_mark_skips, with_kwargs=True)


class _Skip(Tensor):
    """A tensor that is ordinary in everything but `cat`."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function is torch.cat and kwargs == {"dim": 1} and all(map(_is_channels_last, args[0])):
                return torch.cat([pictures.movedim(1, -1) for pictures in args[0]], -1).movedim(-1, 1)
            return function(*args, **kwargs or {})


def _mark_skips(block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    def mark(skip: Tensor) -> Tensor:
        return skip.as_subclass(_Skip) if _is_channels_last(skip) else skip

    if SKIPS not in kwargs:
        return args, kwargs
    return args, kwargs | {SKIPS: pytree.tree_map_only(Tensor, mark, kwargs[SKIPS])}


def _is_channels_last(pictures: Tensor) -> bool:
    return pictures.is_contiguous(memory_format=torch.channels_last) and not pictures.is_contiguous()
