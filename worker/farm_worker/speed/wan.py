"""The only savings that name a family: Wan's transformer, and its VAE, which Qwen-Image shares."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from farm_worker.calls.seam import Call


def without_repeats(call: Call) -> Call:
    """Wan 2.2 gives each token a timestep. Where they are all alike, one spares a pass over six times the tokens."""
    steps = call.kwargs.get("timestep")
    if call.denoiser.kind != "WanTransformer3DModel" or steps is None or steps.ndim != 2:
        return call
    return call.with_arguments(timestep=steps[:, 0]) if (steps == steps[:, :1]).all() else call


def spare_copies(vae: Any) -> None:
    """Its layers copy their frames to pad them, which a convolution can do as it reads, and widen them to enlarge."""
    for layer in vae.modules():
        if type(layer).__name__ in ("WanCausalConv3d", "QwenImageCausalConv3d"):
            width, _, height, _, *time = layer._padding
            layer.padding, layer._padding = (0, height, width), (0, 0, 0, 0, *time)
            layer.forward = partial(_convolve, layer)
        elif type(layer).__name__ in ("WanUpsample", "QwenImageUpsample"):
            layer.forward = partial(_enlarge, layer)


def _convolve(layer: Any, frames: Tensor, cache_x: Tensor | None = None) -> Any:
    past = layer._padding[4]
    if past and (cache_x is None or cache_x.shape[2] != past):
        return type(layer).forward(layer, frames, cache_x)
    return nn.Conv3d.forward(layer, torch.cat([cache_x, frames], 2) if past and cache_x is not None else frames)


def _enlarge(layer: Any, pictures: Tensor) -> Tensor:
    return nn.Upsample.forward(layer, pictures.contiguous(memory_format=torch.channels_last))
