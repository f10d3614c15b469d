"""The step cache skips the calls that its budget says, learns from its errors, and reports them."""

import math

import numpy as np
import pytest
import torch

from farm_worker.calls.approximation import Mean
from farm_worker.calls.call import Call, Denoiser, Position
from farm_worker.speed.step_cache import StepCache
from tests.support import clips

PROMPT = "a red circle moving left"
STEPS = 40


class Run:
    """Calls of a denoiser that is a function of the step and the latents, through a cache."""

    def __init__(self, denoise, share=0.4):
        self.computed = []
        self.errors = Mean()
        self._denoise = denoise
        self._cache = StepCache(share, lambda: None, self.errors)

    def call(self, step, latents=None, name="transformer", run=1):
        latents = torch.zeros(4) if latents is None else latents
        denoiser = Denoiser(name, "Model", ("hidden_states",), "cpu")
        return self._cache(Call(denoiser, (latents,), {}, None, Position(run, step, STEPS), 0), self._ask)

    def _ask(self, call):
        self.computed.append(call.position.step)
        return self._denoise(call.position.step, call.tensors[0])


def line(step, latents):
    return torch.full([4], 1.0 + step)


def curve(step, latents):
    return torch.full([4], 1.0 + step**2)


def test_answers_on_a_line_are_predicted_exactly_and_measure_no_error():
    run = Run(line)
    answers = [float(run.call(step)[0]) for step in range(STEPS)]
    assert answers == pytest.approx(range(1, STEPS + 1))
    assert len(run.computed) == 16
    assert run.errors.value == 0


def test_computed_steps_make_up_for_what_the_skipped_ones_lacked():
    run = Run(curve)
    lacking = [float(curve(step, None)[0] - run.call(step)[0]) for step in range(STEPS)]
    by_skipped_steps = sum(amount for step, amount in enumerate(lacking) if step not in run.computed)
    assert abs(sum(lacking)) < by_skipped_steps / 3
    assert lacking[-1] == 0
    assert 0 < run.errors.value < 1


def test_it_learns_how_answers_follow_the_noise_that_a_sampler_adds():
    noise = torch.randn(STEPS, 256, generator=torch.Generator().manual_seed(0))
    run = Run(lambda step, latents: 2 * latents)
    errors = [
        float((run.call(step, latents) - 2 * latents).norm() / latents.norm()) for step, latents in enumerate(noise)
    ]
    assert max(errors[10:]) < 0.5  # a line alone is off by over 4


def test_an_answer_keeps_its_form_and_may_be_changed_in_place():
    run = Run(
        lambda step, latents: {"video": line(step, latents).bfloat16(), "sound": [torch.full([2, 3], -1.0 * step)]}
    )
    for step in range(STEPS):
        answer = run.call(step, torch.zeros(9))
        assert answer["video"].dtype == torch.bfloat16
        assert answer["video"].tolist() == [1 + step] * 4
        assert torch.allclose(answer["sound"][0], torch.tensor(-1.0 * step))
        answer["video"].zero_()


def test_a_second_expert_and_a_second_run_start_from_their_own_answers():
    run = Run(line)
    for step in range(STEPS):
        run.call(step, name="transformer" if step < 20 else "transformer_2")
    assert {20, 21} <= set(run.computed)
    run.computed.clear()
    for step in range(STEPS):
        run.call(step, run=2)
    assert run.computed[:2] == [0, 1]
    assert len(run.computed) == 16


@pytest.mark.parametrize("value", [0, math.nan, math.inf])
def test_answers_with_no_measurable_error_keep_the_budget_and_report_none(value):
    run = Run(lambda step, latents: torch.full([4], float(value)))
    for step in range(STEPS):
        run.call(step)
    assert len(run.computed) == 16
    assert run.errors.value is None


@pytest.mark.slow
def test_fast_skips_what_it_says_beside_other_jobs_and_after_a_crash(demo, every_call_is_short):
    job = {"prompt": PROMPT, "num_inference_steps": 20, "quality": "fast", "compute_share": 0.5}
    take = demo.start(**job)
    frames = take.frames()
    assert take.metrics().computed_calls == 20
    assert take.metrics().cached_calls == 20
    assert 0 < take.metrics().approximation.cache_error < 0.5
    assert take.metrics().approximation.attention_error is None
    assert clips.meaning(frames) == ("red", "left")

    lossless = demo.start(prompt=PROMPT, num_inference_steps=20)
    assert np.abs(frames.astype(int) - lossless.frames()).mean() < 2
    assert lossless.metrics().approximation is None

    resumed = demo.start(take.chunks()[:11], **job)
    assert np.array_equal(resumed.frames(), frames)
    assert resumed.task.replayed == 11
    assert resumed.task.computed == 9
    assert resumed.metrics().approximation == take.metrics().approximation

    other = demo.start(**job | {"prompt": "blue", "num_inference_steps": 14})
    assert np.abs(demo.render(**job).astype(int) - frames).max() <= 2
    assert other.task.max_batch == 2
