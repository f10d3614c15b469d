"""Whatever the model and the length, windows cover the video exactly once."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from farm.models import presets
from farm.spec.card import Continuation, Motion
from farm.spec.errors import InvalidRequest
from farm.spec.frames import frame_rate
from farm.spec.plan import make_plan
from farm.spec.request import JobRequest
from farm.spec.resolve import resolve

RATES = st.sampled_from([1, 7.5, 8, 16, 23.976, 24, 25, 29.97, 60])
SECONDS = st.floats(0.01, 40)


@st.composite
def cards(draw):
    step = draw(st.sampled_from([1, 4, 8]))
    history = 1 + step * draw(st.integers(0, 2))
    window = history + step * draw(st.integers(1, 30))
    continuation = Continuation(style="video", history=history)
    least = draw(st.sampled_from([1, window]))
    motion = Motion(fps=draw(RATES), frame_step=step, min_frames=least, window=window, continuation=continuation)
    return presets.demo_card().model_copy(update={"motion": motion})


LENGTHS = st.one_of(
    st.builds(dict, prompt=st.just("a"), num_frames=st.integers(1, 600)),
    st.builds(dict, prompt=st.just("a"), seconds=SECONDS),
    st.lists(SECONDS, min_size=1, max_size=4).map(
        lambda s: {"scenes": [{"prompt": str(i), "seconds": x} for i, x in enumerate(s)]}
    ),
)


@given(cards(), LENGTHS, st.none() | RATES, st.sampled_from([{}, {"image": "file_1"}, {"video": "file_1"}]))
def test_no_frame_is_missing_or_doubled(card, length, fps, inputs):
    try:
        request = resolve(JobRequest(**length, fps=fps, inputs=inputs), card)
    except InvalidRequest as error:
        assume("shorter than one frame" not in error.message)
        raise
    assert resolve(request, card) == request
    plan = make_plan(request, card)
    motion = card.motion
    wanted = request.num_frames or round(request.duration * frame_rate(request.fps))
    assert [frame for window in plan.windows for frame in window.played] == list(range(wanted))
    fresh = [frame for window in plan.windows for frame in window.fresh]
    assert fresh == list(range(len(fresh)))
    for index, window in enumerate(plan.windows):
        assert motion.min_frames <= window.frames <= motion.window
        assert (window.frames - 1) % motion.frame_step == 0
        assert window.overlap == (motion.continuation.history if index or "video" in inputs else 0)
        assert window.overlap + len(window.fresh) <= window.frames
        assert all(0 <= pick < len(window.fresh) for pick in plan.picks(window))
    starts = [window.fresh.start / motion.fps for window in plan.windows if window.opens_scene]
    for index, start in enumerate(starts):
        assert start == pytest.approx(
            sum(scene.seconds for scene in (request.scenes or [])[:index]), abs=0.51 / motion.fps
        )


def test_output_i_starts_from_seed_plus_i_and_no_two_windows_share_a_seed():
    card = presets.demo_card()
    plan = make_plan(resolve(JobRequest(prompt="a", seconds=6, n=3, seed=10), card), card)
    seeds = [plan.seed_of(part) for part in range(plan.total_windows)]
    assert seeds[::3] == [10, 11, 12]
    assert len(set(seeds)) == 9
