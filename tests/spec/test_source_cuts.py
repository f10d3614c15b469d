"""Wherever a source's cuts are, windows cover the output once, and none sees both sides of one."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from farm.models import presets
from farm.spec.card import Continuation, Motion
from farm.spec.errors import InvalidRequest
from farm.spec.plan import make_plan
from farm.spec.request import JobRequest
from farm.spec.resolve import resolve
from farm.spec.source_cuts import frames_in
from farm.spec.source_fit import Measured, resolve_by

RATES = st.sampled_from([1, 8, 12, 23.976, 24, 29.97, 60])
CUTS = st.lists(st.floats(0, 25), max_size=6)
VIDEO = {"video": "file_1"}


def smoothing(cuts, source_fps, fps, seconds):
    asked = JobRequest(inputs=VIDEO, fps=fps, source_cuts=cuts)
    request = resolve_by(Measured((64, 64), source_fps, seconds), asked, presets.SMOOTH_CARD)
    return request, make_plan(request, presets.SMOOTH_CARD)


def require_one_side_of_each_cut(plan, cuts):
    for seconds in cuts:
        cut = frames_in(seconds, plan.source_fps)
        is_shown = cut <= max(window.source.start for window in plan.windows)
        if is_shown:
            assert not any(window.source.start < cut < window.source.stop for window in plan.windows)


@settings(max_examples=60)
@given(CUTS, RATES, RATES, st.integers(1, 20))
def test_a_filter_s_windows_cover_the_output_and_keep_to_their_shots(cuts, source_fps, fps, seconds):
    request, plan = smoothing(cuts, source_fps, fps, seconds)
    assert [frame for window in plan.windows for frame in window.played] == list(range(request.num_frames))
    assert all(0 <= window.phase < len(window.source) for window in plan.windows)
    require_one_side_of_each_cut(plan, cuts)


def test_a_filter_passes_cuts_on_at_its_own_rate_if_it_knows_them():
    assert smoothing([5, 1.5, 0, 99], 8, 32, seconds=12)[1].cuts == [48, 160]
    assert smoothing([], 8, 32, seconds=12)[1].cuts == []
    assert smoothing(None, 8, 32, seconds=12)[1].cuts is None


@settings(max_examples=60)
@given(CUTS, RATES, st.integers(3, 20), st.sampled_from([None, Continuation(style="masked_video", history=5)]))
def test_a_redrawn_video_starts_afresh_at_each_cut(cuts, fps, seconds, continuation):
    motion = Motion(fps=8, frame_step=4, min_frames=1, window=13, continuation=continuation)
    inputs = ["video", "mask"]
    card = presets.demo_card().model_copy(update={"motion": motion, "inputs": inputs, "input_sets": []})
    asked = JobRequest(prompt="a", inputs=dict.fromkeys(inputs, "file_1"), seconds=seconds, fps=fps, source_cuts=cuts)
    plan = make_plan(resolve(asked, card), card)
    rendered = plan.windows[-1].fresh.stop
    wanted = {frames_in(cut, 8) for cut in cuts} & set(range(1, rendered))
    assert {window.fresh.start for window in plan.windows[1:] if window.opens_shot} == wanted
    for before, window in pairwise(plan.windows):
        assert (before.fresh.stop, before.played.stop) == (window.fresh.start, window.played.start)
        if window.opens_shot:
            assert (before.ahead, window.overlap) == (0, 0)
    require_one_side_of_each_cut(plan, cuts)


def test_cuts_are_refused_where_there_is_no_such_video():
    with pytest.raises(InvalidRequest, match="source_cuts"):
        resolve(JobRequest(prompt="a", inputs=VIDEO, source_cuts=[1]), presets.demo_card())
