"""A linear layer and its GELU gate in one kernel, for Hopper GPUs."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

TOKENS = tl.constexpr(128)
CHANNELS = tl.constexpr(64)
"""A tile's sides. The layer's inputs and gated outputs are multiples of `CHANNELS`."""


def gated_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`inputs` is tokens by channels. The second half of the layer's outputs gates the first."""
    tokens, depth = inputs.shape
    width = len(weight) // 2
    output = inputs.new_empty(tokens, width)
    tile = [TOKENS.value, CHANNELS.value]
    tiles = triton.cdiv(tokens, TOKENS.value) * (width // CHANNELS.value)
    _gate_tile[(tiles,)](
        TensorDescriptor.from_tensor(inputs, tile),
        TensorDescriptor.from_tensor(weight, [CHANNELS.value, CHANNELS.value]),
        bias,
        TensorDescriptor.from_tensor(output, tile),
        width,
        depth,
        num_stages=3,
    )
    return output


@triton.jit
def _gelu(values):
    """By Abramowitz and Stegun's formula 26.2.17 for the normal distribution's tail, which is within 1e-7."""
    size = tl.abs(values)
    t = tl.fdiv(1.0, 1 + 0.2316419 * size)
    series = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    return tl.maximum(values, 0.0) - size * series * tl.exp2(-0.72134752 * values * values)


@triton.jit
def _gate_tile(inputs, weight, bias, output, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    first_token = tl.program_id(0) // (WIDTH // CHANNELS) * TOKENS
    first_channel = tl.program_id(0) % (WIDTH // CHANNELS) * CHANNELS
    values = tl.zeros([TOKENS, CHANNELS], tl.float32)
    gates = tl.zeros([TOKENS, CHANNELS], tl.float32)
    for start in range(0, DEPTH, CHANNELS):
        tile = inputs.load([first_token, start])
        values = tl.dot(tile, weight.load([first_channel, start]).T, values)
        gates = tl.dot(tile, weight.load([WIDTH + first_channel, start]).T, gates)
    channel = first_channel + tl.arange(0, CHANNELS)
    values += tl.load(bias + channel)[None, :]
    gates += tl.load(bias + WIDTH + channel)[None, :]
    output.store([first_token, first_channel], (values * _gelu(gates)).to(bias.dtype.element_ty))
