"""What a preset's options refuse, before any worker has downloaded it."""

import pytest

from farm.models import presets
from farm.spec.before_card import check_before_card
from farm.spec.card import Options
from farm.spec.errors import InvalidRequest
from farm.spec.request import JobRequest

OPTIONS = {preset.name: preset.options for preset in presets.presets()}
OPTIONS["own"] = Options(runner="own", sigmas=[1, 0.5], refused=["guidance_scale"])


def check(model, fields):
    check_before_card(JobRequest(prompt="red", model=model, **fields), OPTIONS[model])


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        ("wan2.2-a14b-4step", {"num_inference_steps": 8}, "num_inference_steps: .* always takes 4 steps"),
        ("fastwan2.2-5b", {"scheduler": "euler"}, "scheduler: "),
        ("fastwan2.2-5b", {"params": {"flow_shift": 5}}, "params.flow_shift: "),
        ("flux.1-schnell", {"guidance_scale": 0}, "guidance_scale: "),
        ("ltx-2.5", {"negative_prompt": "blurry"}, "negative_prompt: "),
    ],
)
def test_what_the_options_rule_out_is_refused(model, fields, words):
    with pytest.raises(InvalidRequest, match=f"^{words}"):
        check(model, fields)


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("wan2.2-a14b-4step", {"num_inference_steps": 4, "guidance_scale": 2}),
        ("flux.1-schnell", {"num_inference_steps": 8, "scheduler": "euler"}),
        ("ltx-2.5", {"negative_prompt": ""}),
        ("own", {"num_inference_steps": 8, "guidance_scale": 2}),
    ],
)
def test_all_else_is_left_to_the_card(model, fields):
    check(model, fields)
