"""A limit holds by whichever fields a request reaches it."""

import math
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from farm.models import presets
from farm.spec import limits
from farm.spec.card import Limits, Parameter
from farm.spec.errors import InvalidRequest
from farm.spec.request import JobRequest
from farm.spec.resolve import resolve
from farm.spec.values import invalid

DEMO = presets.demo_card()
WHITESPACE = [chr(code) for code in range(sys.maxunicode) if chr(code).isspace()]
INVISIBLE = ["\u200b", "\u2060", "\ufeff"]


def accept(card=DEMO, **fields):
    try:
        request = JobRequest(**{"prompt": "red"} | fields)
    except ValidationError as error:
        raise invalid(error) from None
    return resolve(request, card)


def refused_param(card=DEMO, **fields):
    with pytest.raises(InvalidRequest) as refusal:
        accept(card, **fields)
    return refusal.value.param


def card_with(name, default=None, **fields):
    parameter = Parameter(types=["number", "array"], default=default)
    return DEMO.model_copy(update={"parameters": DEMO.parameters | {name: parameter}} | fields)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"num_frames": 100_000, "fps": 1}, "num_frames"),
        ({"num_frames": 3601, "fps": 1}, "num_frames"),
        ({"num_frames": 28_801}, "num_frames"),
        ({"prompt": None, "scenes": [{"prompt": "red", "seconds": 1801}] * 2}, "scenes"),
        ({"params": {"flow_shift": 0}}, "params.flow_shift"),
        ({"params": {"flow_shift": -1.5}}, "params.flow_shift"),
        ({"params": {"flow_shift": math.nan}}, "params"),
        ({"seed": 2**64}, "seed"),
        ({"seed": -1}, "seed"),
        ({"scheduler": "ddim"}, "scheduler"),
        ({"params": {"scheduler": "euler"}}, "params.scheduler"),
        ({"fps": math.inf}, "fps"),
        ({"prompt": ""}, "prompt"),
    ],
)
def test_a_request_past_a_limit_is_refused(fields, param):
    assert refused_param(**fields) == param


def test_a_request_at_a_limit_is_accepted():
    assert accept(num_frames=3600, fps=1).num_frames == 3600
    assert accept(num_frames=10_000, n=10).n == 10
    assert accept(seconds=3600).seconds == 3600


@given(st.integers(1, limits.FRAMES), st.none() | st.floats(1, limits.FPS), st.integers(1, 16))
def test_no_accepted_video_is_too_long(num_frames, fps, n):
    too_long = num_frames / (fps or DEMO.motion.fps) > limits.SECONDS
    if too_long:
        assert refused_param(num_frames=num_frames, fps=fps, n=n) == "num_frames"
    else:
        assert accept(num_frames=num_frames, fps=fps, n=n).num_frames == num_frames


@given(st.text(WHITESPACE + INVISIBLE, min_size=1))
def test_a_blank_prompt_is_refused_wherever_it_stands(blank):
    assert refused_param(prompt=blank) == "prompt"
    scenes = [{"prompt": "red", "seconds": 1}, {"prompt": blank, "seconds": 1}]
    assert refused_param(prompt=None, scenes=scenes) == "scenes.1.prompt"
    assert accept(prompt=f"{blank}red").prompt == f"{blank}red"


def test_an_input_may_stand_without_words():
    assert accept(prompt="", inputs={"image": "file_1"}).prompt == ""
    assert accept(negative_prompt="").negative_prompt == ""


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("prior_num_inference_steps", limits.STEPS),
        ("base_num_frames", limits.FRAMES),
        ("video_length", limits.FRAMES),
        ("max_area", limits.PIXELS),
        ("output_resolution", math.isqrt(limits.PIXELS)),
        ("upsampling_width", limits.SIDE),
        ("audio_duration", limits.SECONDS),
        ("num_designs_per_prompt", limits.OUTPUTS),
        ("max_sequence_length", limits.TOKENS),
    ],
)
def test_a_pipelines_own_argument_has_the_limit_of_what_it_counts(name, most):
    card = card_with(name)
    assert accept(card, params={name: most}).params == {name: most}
    assert refused_param(card, params={name: most + 1}) == f"params.{name}"


def test_any_other_whole_number_is_bounded_unless_it_is_a_seed_or_the_default():
    counts = {name: Parameter(types=["integer"], default=10_000) for name in ("repeats", "noise_seed")}
    card = DEMO.model_copy(update={"parameters": DEMO.parameters | counts})
    assert refused_param(card, params={"repeats": 8193}) == "params.repeats"
    assert accept(card, params={"repeats": 10_000, "noise_seed": 2**40}).params["repeats"] == 10_000


def test_a_pipelines_own_argument_has_the_models_limit():
    card = card_with("prior_num_inference_steps", limits=Limits(steps=20))
    assert refused_param(card, params={"prior_num_inference_steps": 21})
    card = card_with("sigmas", limits=Limits(steps=20))
    assert refused_param(card, params={"sigmas": [0.5] * 21}) == "params.sigmas"


def test_a_models_default_is_held_to_the_limits():
    assert refused_param(card_with("width", limits.SIDE * 2, sizes=None)) == "width"


def test_a_stored_request_is_read_though_its_prompt_is_blank():
    assert JobRequest.read({"prompt": " "}).prompt == " "
