"""A group norm of channels-last pictures in two passes over them, with an offset before it and SiLU after."""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHANNELS = tl.constexpr(64)
POSITIONS = tl.constexpr(64)
"""The sides of a tile."""
RUN_POSITIONS = 256
MOST_RUNS = 256
"""A picture's positions are summed in runs, whose length doesn't depend on the batch."""
STRIP = tl.constexpr(8)
"""A tile is summed this many positions at a time, which leaves registers free for the loads of the next tiles."""
RUNS_AT_ONCE = tl.constexpr(32)


def normalize(
    pictures: Tensor, offsets: Tensor | None, groups: int, weight: Tensor, bias: Tensor, eps: float, *, silu: bool
) -> Tensor:
    """`pictures` is rows by positions by channels, and `offsets` rows by channels."""
    rows, positions, channels = pictures.shape
    run_length = max(RUN_POSITIONS, triton.next_power_of_2(triton.cdiv(positions, MOST_RUNS)))
    runs = triton.cdiv(positions, run_length)
    columns = triton.cdiv(channels, CHANNELS.value)
    sums = pictures.new_empty((rows, runs, 2, channels), dtype=torch.float32)
    _sum_runs[(rows * runs * columns,)](pictures, sums, positions, channels, runs, run_length, num_warps=2)

    lines = pictures.new_empty((rows, 2, channels), dtype=torch.float32)
    width = triton.next_power_of_2(channels // groups)
    _fit_lines[(rows * groups,)](
        pictures, offsets, sums, weight, bias, lines, positions, channels, runs, groups, eps, width
    )

    output = torch.empty_like(pictures)
    tiles = triton.cdiv(positions, POSITIONS.value)
    _apply_lines[(rows * tiles * columns,)](pictures, lines, output, positions, channels, tiles, silu)
    return output


@triton.jit
def _place_of(program, parts, channels):
    """A program's row, its part of the positions, and its channels."""
    columns = tl.cdiv(channels, CHANNELS)
    part = program // columns
    return (part // parts).to(tl.int64), part % parts, program % columns * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit(do_not_specialize=["positions", "runs", "run_length"])
def _sum_runs(pictures, sums, positions, channels, runs, run_length):
    """Values are measured from the picture's first, since the squares of a large mean would drown the variance."""
    row, run, channel = _place_of(tl.program_id(0), runs, channels)
    is_channel = channel < channels
    picture = pictures + row * positions * channels + channel
    first = tl.load(picture, is_channel).to(tl.float32)[None, :]
    total = tl.zeros([STRIP, CHANNELS], tl.float32)
    squares = tl.zeros([STRIP, CHANNELS], tl.float32)
    end = tl.minimum((run + 1) * run_length, positions)
    for start in tl.range(run * run_length, end, POSITIONS, num_stages=3):
        for offset in tl.static_range(0, POSITIONS, STRIP):
            position = start + offset + tl.arange(0, STRIP)[:, None]
            is_inside = (position < positions) & is_channel[None, :]
            values = tl.load(picture[None, :] + position.to(tl.int64) * channels, is_inside)
            distances = tl.where(is_inside, values.to(tl.float32) - first, 0.0)
            total += distances
            squares += distances * distances
    own_sums = sums + (row * runs + run) * 2 * channels + channel
    tl.store(own_sums, tl.sum(total, 0), is_channel)
    tl.store(own_sums + channels, tl.sum(squares, 0), is_channel)


@triton.jit(do_not_specialize=["positions", "runs", "groups"])
def _fit_lines(
    pictures, offsets, sums, weight, bias, lines, positions, channels, runs, groups, eps, WIDTH: tl.constexpr
):
    """For each channel of one group: the gain and the shift that normalize it."""
    row = (tl.program_id(0) // groups).to(tl.int64)
    size = channels // groups
    channel = tl.program_id(0) % groups * size + tl.arange(0, WIDTH)
    is_channel = tl.arange(0, WIDTH) < size
    total = tl.zeros([WIDTH], tl.float32)
    squares = tl.zeros([WIDTH], tl.float32)
    for start in range(0, runs, RUNS_AT_ONCE):
        run = start + tl.arange(0, RUNS_AT_ONCE)[:, None]
        own_sums = sums + (row * runs + run) * 2 * channels + channel[None, :]
        is_inside = (run < runs) & is_channel[None, :]
        total += tl.sum(tl.load(own_sums, is_inside, 0.0), 0)
        squares += tl.sum(tl.load(own_sums + channels, is_inside, 0.0), 0)

    offset = tl.zeros([WIDTH], tl.float32)
    if offsets is not None:
        offset = tl.load(offsets + row * channels + channel, is_channel, 0.0).to(tl.float32)
    first = tl.load(pictures + row * positions * channels + channel, is_channel, 0.0).to(tl.float32)
    distance = total / positions
    means = first + distance + offset
    variances = tl.maximum(squares / positions - distance * distance, 0.0)
    mean = tl.sum(means) / size
    variance = tl.sum(tl.where(is_channel, variances + (means - mean) * (means - mean), 0.0)) / size
    gain = tl.rsqrt(variance + eps) * tl.load(weight + channel, is_channel).to(tl.float32)
    shift = tl.load(bias + channel, is_channel).to(tl.float32) + (offset - mean) * gain
    tl.store(lines + row * 2 * channels + channel, gain, is_channel)
    tl.store(lines + (row * 2 + 1) * channels + channel, shift, is_channel)


@triton.jit(do_not_specialize=["positions", "tiles"])
def _apply_lines(pictures, lines, output, positions, channels, tiles, SILU: tl.constexpr):
    """It goes backwards, since the cache still holds the end of the first pass."""
    row, tile, channel = _place_of(tl.num_programs(0) - 1 - tl.program_id(0), tiles, channels)
    is_channel = channel < channels
    position = tile * POSITIONS + tl.arange(0, POSITIONS)[:, None]
    places = (row * positions + position) * channels + channel[None, :]
    is_inside = (position < positions) & is_channel[None, :]
    values = tl.load(pictures + places, is_inside).to(tl.float32)
    gain = tl.load(lines + row * 2 * channels + channel, is_channel)
    shift = tl.load(lines + (row * 2 + 1) * channels + channel, is_channel)
    normal = values * gain[None, :] + shift[None, :]
    if SILU:
        normal = normal / (1 + tl.exp(-normal))
    tl.store(output + places, normal, is_inside)
