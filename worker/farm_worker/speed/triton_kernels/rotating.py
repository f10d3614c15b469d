"""Centres heads, multiplies them by a matrix and rounds them to FP8, in one pass over their memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS_PER_STEP = 64
TOKENS_PER_PROGRAM = 256
"""A program reads the matrix once for so many."""
LAUNCH = {"num_warps": 4, "num_stages": 2}


def rotate(heads: Tensor, mean: Tensor | None, matrix: Tensor, guess: Tensor) -> tuple[Tensor, Tensor]:
    """The heads in FP8, and the bound of each, which FP8's largest value stands for.

    The first pass trusts the guess, and notes any larger value. The second does again only the heads that had one.
    """
    heads = heads if heads.stride(-1) == 1 else heads.contiguous()
    rows, tokens, heads_per_row, channels = heads.shape
    output = torch.empty(heads.shape, dtype=torch.float8_e4m3fn, device=heads.device)
    mean = None if mean is None else mean.contiguous()
    guess = guess.contiguous()
    bound = guess.clone()
    for is_second_pass in (False, True):
        _rotate[heads_per_row, triton.cdiv(tokens, TOKENS_PER_PROGRAM), rows](
            heads, mean, matrix, guess, bound, output, tokens, *heads.stride()[:3],
            channels, TOKENS_PER_STEP, TOKENS_PER_PROGRAM, torch.finfo(output.dtype).max, is_second_pass, **LAUNCH,
        )  # fmt: skip
    return output, bound


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    heads, mean, matrix, guesses, bounds, output, tokens, row_stride, token_stride, head_stride,
    CHANNELS: tl.constexpr, STEP: tl.constexpr, TOKENS: tl.constexpr, FP8_MAX: tl.constexpr,
    IS_SECOND_PASS: tl.constexpr,
):  # fmt: skip
    """Some tokens of one head."""
    head = tl.program_id(0).to(tl.int64)
    heads_per_row = tl.num_programs(0)
    first_token = tl.program_id(1) * TOKENS
    row = tl.program_id(2).to(tl.int64)
    head_number = row * heads_per_row + head
    bound = tl.load(guesses + head_number)
    if IS_SECOND_PASS:
        largest = tl.load(bounds + head_number)
        if largest <= bound:
            return
        bound = largest

    channel = tl.arange(0, CHANNELS)[None, :]
    rotation = tl.load(matrix + channel.T * CHANNELS + channel)
    if mean is not None:
        centre = tl.load(mean + head_number * CHANNELS + channel)
    heads += row * row_stride + head * head_stride + channel
    output += (row * tokens * heads_per_row + head) * CHANNELS + channel
    sizes = tl.zeros([STEP], tl.float32)
    for start in range(first_token, tl.minimum(first_token + TOKENS, tokens), STEP):
        token = start + tl.arange(0, STEP)
        place = tl.minimum(token, tokens - 1).to(tl.int64)[:, None]
        values = tl.load(heads + place * token_stride)
        if mean is not None:
            values = (values - centre).to(values.dtype)
        rotated = tl.dot(values, rotation)
        sizes = tl.maximum(sizes, tl.max(tl.abs(rotated), 1))
        tl.store(output + place * heads_per_row * CHANNELS, rotated * (FP8_MAX / bound), (token < tokens)[:, None])
    if not IS_SECOND_PASS:
        size = tl.max(sizes)
        tl.atomic_max(bounds + head_number, size, size > bound)
