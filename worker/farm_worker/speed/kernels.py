"""Small operators that the rewrites use, and that the compiler doesn't reach by itself."""

from functools import cache

import torch
from torch import Tensor
from torch.library import custom_op

from farm_worker.speed.triton_kernels import launching_triton


@custom_op("farm::linear_gelu", mutates_args=(), device_types="cuda")
def linear_gelu(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A linear layer and GELU's tanh form, which cuBLAS applies as it writes.

    That saves a pass over the output.
    """
    product = torch._addmm_activation(bias, inputs.flatten(0, -2), weight.T, use_gelu=True)
    return product.view(*inputs.shape[:-1], -1)


@linear_gelu.register_fake
def _(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return inputs.new_empty((*inputs.shape[:-1], weight.shape[0]))


@custom_op("farm::stored", mutates_args=())
def stored(values: Tensor) -> Tensor:
    """Has the compiler work these values out once, and not again for each channel or layer that reads them."""
    return values.clone()


@stored.register_fake
def _(values: Tensor) -> Tensor:
    return torch.empty_like(values)


@custom_op("farm::rotate_to_fp8", mutates_args=(), tags=[torch.Tag.flexible_layout])
def rotate_to_fp8(heads: Tensor, mean: Tensor | None, guess: Tensor) -> tuple[Tensor, Tensor]:
    """Takes the mean off heads, mixes their channels so that no outlier stays in one, and rounds them to FP8.

    Also returns each head's bound, which FP8's largest value stands for. That is the guess, unless a value
    exceeds it. Dot products grow by the number of channels.
    """
    centred = heads if mean is None else (heads - mean).to(heads.dtype)
    rotated = centred.float() @ _hadamard_matrix(heads.shape[-1], heads.device).float()
    bound = torch.maximum(guess, rotated.abs().amax((1, 3)))
    scaled = rotated * (torch.finfo(torch.float8_e4m3fn).max / bound[:, None, :, None])
    return scaled.to(torch.float8_e4m3fn, memory_format=torch.contiguous_format), bound


@rotate_to_fp8.register_kernel("cuda")
def _(heads: Tensor, mean: Tensor | None, guess: Tensor) -> tuple[Tensor, Tensor]:
    with launching_triton():
        from farm_worker.speed.triton_kernels.rotating import rotate

        return rotate(heads, mean, _hadamard_matrix(heads.shape[-1], heads.device), guess)


@rotate_to_fp8.register_fake
def _(heads: Tensor, mean: Tensor | None, guess: Tensor) -> tuple[Tensor, Tensor]:
    return heads.new_empty(heads.shape, dtype=torch.float8_e4m3fn), guess.new_empty(guess.shape)


@cache
def _hadamard_matrix(size: int, device: torch.device) -> Tensor:
    """It is orthogonal but for a factor of the root of its size, which keeps it exact in half precision."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.to(device, torch.bfloat16)
