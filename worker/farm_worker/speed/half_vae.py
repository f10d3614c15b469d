"""A copy of a VAE in half precision, channels-last, whose decoder can be compiled."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from farm_worker.speed import wan
from farm_worker.speed.recipe import STOCK, Recipe
from farm_worker.speed.regions import Regions, blocks_of

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
COMPILED = Recipe(compiled=True, rewrites=True)
TORCH_NORMS = (nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase)
"""These sum in single precision by themselves."""


class HalfVae:
    def __init__(self, vae: Any, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._vae = copy.deepcopy(vae)
        for weight in chain(self._vae.parameters(), self._vae.buffers()):
            if weight.is_floating_point():
                weight.data = weight.data.to(dtype, memory_format=_layout_for(weight))
        wan.spare_copies(self._vae)
        self._regions = Regions(blocks_of(self._vae.decoder) if hasattr(self._vae, "decoder") else {})
        if dtype == torch.float16 and vae.dtype != dtype:
            self._widen_own_norms()

    def ready(self, *, compiled: bool) -> Any:
        """The module, with its blocks compiled or not."""
        self._regions.use(COMPILED if compiled else STOCK)
        return self._vae

    def convert(self, arguments: Any) -> Any:
        """Give a decode's arguments this copy's precision and layout."""
        return pytree.tree_map_only(Tensor, self._convert_one, arguments)

    def _convert_one(self, tensor: Tensor) -> Tensor:
        if tensor.ndim < 2:
            return tensor
        return tensor.to(self._dtype, memory_format=_layout_for(tensor))

    def _widen_own_norms(self) -> None:
        """Run the norms that a model writes out by hand in single precision.

        They square their input, which in float16 overflows from 256 on. The norm then gives zeros, not NaN.
        """
        compiled = {layer for block in self._regions.blocks.values() for layer in block.modules()}
        for layer in self._vae.modules():
            is_norm = "norm" in type(layer).__name__.lower() and not list(layer.children())
            if is_norm and not isinstance(layer, TORCH_NORMS) and layer not in compiled:
                layer.float()
                layer.register_forward_pre_hook(lambda _, args: (args[0].float(), *args[1:]))
                layer.register_forward_hook(lambda _, args, output: output.to(torch.float16))


def _layout_for(tensor: Tensor) -> torch.memory_format:
    return CHANNELS_LAST.get(tensor.ndim, torch.preserve_format)
