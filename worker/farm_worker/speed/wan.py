"""The only savings that name a family: Wan's transformer, and its VAE, which Qwen-Image shares."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from farm_worker.calls.call import Call


def without_repeats(call: Call) -> Call:
    """Give a row one timestep where Wan 2.2 gives all its tokens the same.

    That spares a pass over the tokens.
    """
    steps = call.kwargs.get("timestep")
    if call.denoiser.class_name != "WanTransformer3DModel" or steps is None or steps.ndim != 2:
        return call
    return call.with_arguments(timestep=steps[:, 0]) if (steps == steps[:, :1]).all() else call


def spare_copies(vae: Any) -> None:
    """Change a VAE's layers so that they copy less.

    As they are, they copy frames to pad them, which a convolution can do as it reads, and widen them to enlarge.
    """
    for layer in vae.modules():
        if type(layer).__name__ in ("WanCausalConv3d", "QwenImageCausalConv3d"):
            width, _, height, _, *time = layer._padding
            layer.padding = (0, height, width)
            layer._padding = (0, 0, 0, 0, *time)
            layer.forward = partial(_convolve, layer)
        elif type(layer).__name__ in ("WanUpsample", "QwenImageUpsample"):
            layer.forward = partial(_enlarge, layer)


def _convolve(layer: Any, frames: Tensor, cache_x: Tensor | None = None) -> Any:
    past_frames = layer._padding[4]
    if not past_frames:
        return nn.Conv3d.forward(layer, frames)
    if cache_x is None or cache_x.shape[2] != past_frames:
        return type(layer).forward(layer, frames, cache_x)
    return nn.Conv3d.forward(layer, torch.cat([cache_x, frames], 2))


def _enlarge(layer: Any, pictures: Tensor) -> Tensor:
    return nn.Upsample.forward(layer, pictures.contiguous(memory_format=torch.channels_last))
