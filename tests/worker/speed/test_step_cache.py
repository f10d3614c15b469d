"""The step cache skips the calls that its budget says, and no others."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm_worker.speed.step_cache import computed_steps
from tests.support import clips

PROMPT = "a red circle moving left"


@given(st.integers(1, 1000), st.none() | st.floats(0.1, 1))
def test_the_step_cache_keeps_to_its_budget_and_computes_both_ends(steps, share):
    computed = computed_steps(steps, share)
    assert computed <= set(range(steps))
    assert {0, min(1, steps - 1), steps - 1} <= computed
    assert len(computed) == min(
        steps,
        max(3, round(share * steps)) if share else max(10, round(0.45 * steps)),
    )


@pytest.mark.slow
def test_fast_skips_what_it_says_beside_other_jobs_and_after_a_crash(demo, every_call_is_short):
    job = {"prompt": PROMPT, "num_inference_steps": 20, "quality": "fast", "compute_share": 0.5}
    take = demo.start(**job)
    frames = take.frames()
    assert take.metrics().computed_calls == 20
    assert take.metrics().cached_calls == 20
    assert clips.meaning(frames) == ("red", "left")
    assert np.abs(frames.astype(int) - demo.render(prompt=PROMPT, num_inference_steps=20)).mean() < 2

    resumed = demo.start(take.chunks()[:11], **job)
    assert np.array_equal(resumed.frames(), frames)
    assert resumed.task.replayed == 11
    assert resumed.task.computed == 9

    other = demo.start(**job | {"prompt": "blue", "num_inference_steps": 14})
    assert np.abs(demo.render(**job).astype(int) - frames).max() <= 2
    assert other.task.max_batch == 2
