"""A linear layer and its GELU gate in one kernel, for Hopper GPUs."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

TOKENS = tl.constexpr(128)
CHANNELS = tl.constexpr(64)
"""A tile's sides. The layer's inputs and gated outputs are multiples of `CHANNELS`."""
PROGRAMS_PER_MULTIPROCESSOR = 2
"""While one gates its tile, the other multiplies."""


def gated_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`inputs` is tokens by channels. The second half of the layer's outputs gates the first."""
    tokens, depth = inputs.shape
    width = len(weight) // 2
    output = inputs.new_empty(tokens, width)
    tile = [TOKENS.value, CHANNELS.value]
    tiles = triton.cdiv(tokens, TOKENS.value) * (width // CHANNELS.value)
    multiprocessors = torch.cuda.get_device_properties(inputs.device).multi_processor_count
    _gate_tiles[(min(tiles, PROGRAMS_PER_MULTIPROCESSOR * multiprocessors),)](
        TensorDescriptor.from_tensor(inputs, tile),
        TensorDescriptor.from_tensor(weight.view(2, width, depth), [2, CHANNELS.value, CHANNELS.value]),
        bias,
        TensorDescriptor.from_tensor(output, tile),
        tiles,
        width,
        depth,
        num_stages=3,
    )
    return output


@triton.jit
def _gelu(values):
    """The polynomial is fitted to the logarithm of the normal distribution's tail. The result is within 1e-6."""
    size = tl.abs(values)
    higher_terms = -0.0523434398 + size * (0.00728248071 + size * -0.000500277666)
    log_tail = -1.00000185 + size * (-1.1510521 + size * (-0.459413919 + size * higher_terms))
    return tl.maximum(values, 0.0) - size * tl.exp2(log_tail)


@triton.jit(do_not_specialize=["tiles"])
def _gate_tiles(inputs, weight, bias, output, tiles, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    """One product gives a tile's values and its gates, side by side. The next tile loads while it is gated."""
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        first_token = tile // (WIDTH // CHANNELS) * TOKENS
        first_channel = tile % (WIDTH // CHANNELS) * CHANNELS
        both = tl.zeros([TOKENS, 2 * CHANNELS], tl.float32)
        for start in range(0, DEPTH, CHANNELS):
            tokens = inputs.load([first_token, start])
            weights = weight.load([0, first_channel, start]).reshape(2 * CHANNELS, CHANNELS)
            both = tl.dot(tokens, weights.T, both)
        values, gates = both.reshape(TOKENS, 2, CHANNELS).permute(0, 2, 1).split()
        channel = first_channel + tl.arange(0, CHANNELS)
        values += tl.load(bias + channel)[None, :]
        gates += tl.load(bias + WIDTH + channel)[None, :]
        output.store([first_token, first_channel], (values * _gelu(gates)).to(bias.dtype.element_ty))
