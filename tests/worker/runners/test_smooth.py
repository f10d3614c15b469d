"""Motion interpolation, and the cuts that it must not blend across."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm_worker.runners.smooth import find_cuts, interpolate


def shot(count, colour, start=0, speed=2, side=64):
    """A small square that moves over a dark ground."""
    frames = np.full((count, side, side, 3), 26, np.uint8)
    for index, frame in enumerate(frames):
        left = start + round(speed * index)
        frame[side // 4 : side // 2, left : left + side // 4] = colour
    return frames


RED = (235, 38, 38)
BLUE = (46, 77, 242)


@pytest.mark.parametrize(
    ("shots", "cuts"),
    [
        ([shot(12, RED)], []),
        ([shot(12, RED, speed=0)], []),
        ([shot(6, RED).repeat(2, axis=0)], []),
        ([shot(6, RED), shot(6, RED, start=36)], [6]),
        ([shot(6, RED), shot(6, BLUE, start=12)], [6]),
        ([shot(6, RED), shot(1, BLUE, start=40), shot(6, RED)], [6, 7]),
        ([shot(1, BLUE, start=40), shot(6, RED)], [1]),
    ],
    ids=["moving", "still", "on twos", "a jump", "a new colour", "a flash", "at the start"],
)
def test_cuts_are_found_between_dark_shots(shots, cuts):
    assert find_cuts(np.concatenate(shots)) == cuts


def test_no_frame_has_something_of_both_sides_of_a_cut():
    source = np.concatenate([shot(6, RED), shot(6, BLUE, start=36)])
    frames = np.stack(list(interpolate(source, 0, Fraction(1, 4), range(48), find_cuts(source))))
    assert np.array_equal(frames[::4], source)
    assert frames[:24, ..., 2].max() < 60
    assert frames[24:, ..., 0].max() < 60
    assert not np.array_equal(frames[2], frames[0])


@settings(max_examples=25)
@given(st.sampled_from([Fraction(1), Fraction(1, 2), Fraction(2, 5), Fraction(1001, 2500)]), st.integers(0, 90_000))
def test_each_frame_shows_its_own_moment_wherever_the_window_starts(stride, first):
    source = np.stack([np.full((8, 8, 3), 20 * index, np.uint8) for index in range(10)])
    wanted = range(int(first / stride) + 1, int((first + 9) / stride))
    levels = [frame.mean() for frame in interpolate(source, first, stride, wanted, cuts=[])]
    assert levels == pytest.approx([float(20 * (number * stride - first)) for number in wanted], abs=2)
