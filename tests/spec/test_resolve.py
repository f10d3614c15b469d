"""What a card lets a request ask for."""

import pytest

from farm.models import presets
from farm.spec.card import Abilities, Continuation, Limits, Motion, Parameter, Sound
from farm.spec.errors import InvalidRequest
from farm.spec.plan import make_plan
from farm.spec.request import JobRequest
from farm.spec.resolve import resolve

DEFAULTS = {"prompt": None, "negative_prompt": "ugly", "num_inference_steps": 50, "strength": 0.8}
SIDES = {"width": 64, "height": 64}


def card(defaults=DEFAULTS | SIDES, **fields):
    parameters = {name: Parameter(types=["number"], default=default) for name, default in defaults.items()}
    inputs = ["image", "mask_image", "video", "last_image", "prompt_embeds", "negative_prompt_embeds"]
    plain = {"kind": "image", "motion": None, "sizes": None, "parameters": parameters, "inputs": inputs}
    plain |= {"input_sets": [], "input_needs": {}, "thresholds": {}, "loras": "none", "outputs_latents": False}
    return presets.demo_card().model_copy(update=plain | fields)


def video(continuation, **fields):
    motion = Motion(fps=8, frame_step=4, min_frames=1, window=17, continuation=continuation)
    return card(kind="video", motion=motion, outputs_latents=True, **fields)


CARDS = {
    "plain": card(abilities=Abilities(interleaves=True, stacks=True, resumes=False)),
    "editor": card(
        input_sets=[["prompt_embeds"], ["image", "mask_image"]],
        input_needs={"strength": ["image"], "mask_image": ["image"], "negative_prompt": ["strength"]},
    ),
    "inpainter": card(required_inputs=["image", "mask_image"]),
    "limited": video(None, limits=Limits(pixels=64 * 64, frames=9, steps=20, outputs=2)),
    "audio": card(DEFAULTS, kind="audio", sound=Sound(sample_rate=8000, seconds=5, most_seconds=10)),
    "chain": video(Continuation(style="video", history=5), required_inputs=["image"]),
    "restyler": video(None),
}


def resolved(model, inputs="", **fields):
    request = JobRequest(**{"prompt": "a"} | fields, model=model, inputs=dict.fromkeys(inputs.split(), "file_1"))
    request = resolve(request, CARDS[model])
    assert resolve(JobRequest.read(request.model_dump()), CARDS[model]) == request
    return request


@pytest.mark.parametrize(
    ("model", "inputs", "fields", "param"),
    [
        ("plain", "", {"format": "latents"}, "format"),
        ("plain", "", {"format": "wav"}, "format"),
        ("plain", "", {"previews": 1}, "previews"),
        ("plain", "", {"loras": [{"name": "ink"}]}, "loras"),
        ("plain", "", {"prompt": None}, "prompt"),
        ("plain", "prompt_embeds", {}, "inputs.prompt_embeds"),
        ("editor", "", {"params": {"strength": 0.5}}, "params.strength"),
        ("editor", "", {"negative_prompt": "dull"}, "negative_prompt"),
        ("editor", "mask_image", {}, "inputs.mask_image"),
        ("editor", "image prompt_embeds", {"prompt": None}, "inputs"),
        ("inpainter", "image", {}, "inputs.mask_image"),
        ("limited", "", {"width": 128}, "width"),
        ("limited", "", {"num_frames": 10}, "num_frames"),
        ("limited", "", {"num_inference_steps": 21}, "num_inference_steps"),
        ("limited", "", {"n": 3}, "n"),
        ("audio", "", {"seconds": 11}, "seconds"),
        ("audio", "", {"width": 64}, "width"),
        ("audio", "", {"format": "mp4"}, "format"),
        ("audio", "", {"previews": 1}, "previews"),
        ("chain", "last_image", {}, "inputs.image"),
        ("chain", "image video", {}, "inputs"),
        ("chain", "image mask_image", {"num_frames": 18}, "num_frames"),
        ("chain", "video", {"num_frames": 13, "format": "latents"}, "num_frames"),
        ("restyler", "video image", {"seconds": 3}, "seconds"),
        ("restyler", "", {"format": "latents", "fps": 24}, "fps"),
    ],
)
def test_what_would_be_ignored_or_is_too_much_is_refused(model, inputs, fields, param):
    with pytest.raises(InvalidRequest) as refusal:
        resolved(model, inputs, **fields)
    assert refusal.value.param == param


def test_defaults_never_get_a_request_refused():
    assert resolved("editor").negative_prompt == "ugly"
    assert resolved("limited").num_inference_steps == 20
    assert resolved("limited").num_frames == 9
    assert resolved("audio").seconds == 5
    assert resolved("audio").format == "wav"
    assert resolved("audio").width is None
    embedded = resolved("plain", "prompt_embeds negative_prompt_embeds", prompt="")
    assert embedded.prompt is None
    assert embedded.negative_prompt is None


def test_a_video_opens_a_chain_only_where_the_model_continues():
    extended = make_plan(resolved("chain", "video last_image", num_frames=24), CARDS["chain"])
    assert extended.opening == "video"
    assert [window.overlap for window in extended.windows] == [5, 5]
    restyled = make_plan(resolved("restyler", "video image"), CARDS["restyler"])
    assert restyled.opening is None
    assert [window.overlap for window in restyled.windows] == [0]


def test_the_default_length_fits_the_one_window_that_an_input_allows():
    assert resolved("chain", "video", format="latents").num_frames == 12
