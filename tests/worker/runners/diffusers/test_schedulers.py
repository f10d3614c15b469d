"""A request's choice of scheduler, and a model's fixed schedule, against plain diffusers."""

import diffusers
import numpy as np
import pytest
import torch

from farm.spec.errors import InvalidRequest
from farm_worker.runners.runner import InvalidModel
from tests.support import clips, tiny
from tests.support.families import PHOTO

pytestmark = pytest.mark.slow

PICTURE = {"prompt": "red", "width": 32, "height": 32, "seed": 3}
VIDEO = PICTURE | {"num_frames": 5}
STEPS = {"num_inference_steps": 4}

DPM = "DPMSolverMultistepScheduler"
FLOW_EULER = "FlowMatchEulerDiscreteScheduler"
SDE = {"algorithm_type": "sde-dpmsolver++"}
KARRAS = {"use_karras_sigmas": True}
SDXL_SCHEDULERS = {
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_karras": ("EulerDiscreteScheduler", KARRAS),
    "euler_ancestral": ("EulerAncestralDiscreteScheduler", {}),
    "dpmpp_2m": (DPM, {}),
    "dpmpp_2m_karras": (DPM, KARRAS),
    "dpmpp_2m_sde": (DPM, SDE),
    "dpmpp_2m_sde_karras": (DPM, SDE | KARRAS),
    "uni_pc": ("UniPCMultistepScheduler", {}),
    "ddim": ("DDIMScheduler", {"clip_sample": False}),
    "lcm": ("LCMScheduler", {}),
}
WAN_SCHEDULERS = {
    "euler": (FLOW_EULER, {"shift": 7}),
    "uni_pc": ("UniPCMultistepScheduler", {"flow_shift": 7}),
    "dpmpp_2m": (DPM, {"flow_shift": 7, "solver_type": "midpoint"}),
}


def plain_with(folder, class_name, settings, **call):
    stock = clips.pipeline(str(folder))
    config = stock.scheduler.load_config(folder / "scheduler")
    stock.scheduler = getattr(diffusers, class_name).from_config(config, **settings)
    return clips.plain(folder, **call)


def test_jobs_that_run_together_each_get_the_scheduler_that_they_chose(harness_of):
    harness, folder = harness_of(tiny.sdxl)
    assert harness.card.schedulers == list(SDXL_SCHEDULERS)
    takes = {name: harness.start(**PICTURE, **STEPS, scheduler=name, quality="exact") for name in SDXL_SCHEDULERS}
    for name, (class_name, settings) in SDXL_SCHEDULERS.items():
        wanted = plain_with(folder, class_name, settings, **PICTURE, **STEPS)
        assert np.array_equal(takes[name].frames(), wanted), name
    assert len({take.frames().tobytes() for take in takes.values()}) == len(takes)
    assert np.array_equal(harness.render(**PICTURE, **STEPS, quality="exact"), takes["euler"].frames())


def test_a_chosen_flow_scheduler_keeps_the_models_shift(harness_of):
    harness, folder = harness_of(tiny.wan, defaults={"flow_shift": 7})
    for name, (class_name, settings) in WAN_SCHEDULERS.items():
        frames = harness.render(**VIDEO, **STEPS, scheduler=name, quality="exact")
        assert np.array_equal(frames, plain_with(folder, class_name, settings, **VIDEO, **STEPS)), name


@pytest.mark.parametrize(
    ("build", "request_fields"),
    [(tiny.flux, PICTURE | {"inputs": {"image": PHOTO}}), (tiny.vace, VIDEO), (tiny.modular_wan, VIDEO)],
)
def test_each_scheduler_on_a_card_renders_and_resumes(harness_of, build, request_fields):
    harness, _ = harness_of(build)
    assert {"euler", "lcm"} <= set(harness.card.schedulers)
    seen = set()
    for name in harness.card.schedulers:
        job = request_fields | STEPS | {"scheduler": name, "quality": "exact"}
        whole = harness.start(**job)
        seen.add(whole.frames().tobytes())
        resumed = harness.start(whole.chunks()[:-1], **job)
        assert np.array_equal(resumed.frames(), whole.frames())
        assert resumed.task.computed == 1
    assert len(seen) == len(harness.card.schedulers)


def test_noise_added_between_steps_goes_on_from_the_jobs_generator(harness_of, monkeypatch):
    """Wan's pipeline gives its scheduler no generator."""
    harness, _ = harness_of(tiny.wan)
    module = diffusers.schedulers.scheduling_flow_match_euler_discrete
    draw = module.randn_tensor
    drawn = []

    def recording(*args, **kwargs):
        drawn.append(draw(*args, **kwargs))
        return drawn[-1]

    monkeypatch.setattr(module, "randn_tensor", recording)
    harness.render(**VIDEO, **STEPS, scheduler="lcm")
    generator = torch.Generator().manual_seed(VIDEO["seed"])
    _starting_noise, second = (torch.randn(drawn[0].shape, generator=generator) for _ in range(2))
    assert torch.equal(drawn[0], second)


def test_a_model_can_have_a_default_scheduler_or_allow_no_choice(harness_of):
    harness, folder = harness_of(tiny.stable_diffusion, defaults={"scheduler": "dpmpp_2m"})
    take = harness.start(**PICTURE, **STEPS, quality="exact")
    assert take.start.request.scheduler == "dpmpp_2m"
    assert np.array_equal(take.frames(), plain_with(folder, DPM, {}, **PICTURE, **STEPS))
    assert harness.load("strict", folder, refused=["scheduler"]).schedulers == []
    assert harness.load("edm", folder, scheduler={"name": "EDMEulerScheduler"}).schedulers == []
    with pytest.raises(InvalidModel, match="Choose from: euler"):
        harness.load("typo", folder, defaults={"scheduler": "oiler"})


@pytest.mark.parametrize(
    ("class_name", "option", "argument"),
    [
        ("LCMScheduler", {"timesteps": [999, 749, 499, 249]}, {"timesteps": [999, 749, 499, 249]}),
        ("EulerDiscreteScheduler", {"sigmas": [14.6, 3.8, 0.9]}, {"sigmas": [14.6, 3.8, 0.9, 0.0]}),
    ],
)
def test_a_fixed_schedule_is_that_of_every_job(harness_of, class_name, option, argument):
    harness, folder = harness_of(tiny.sdxl, scheduler={"name": class_name}, **option)
    [schedule] = option.values()
    take = harness.start(**PICTURE, quality="exact")
    assert take.start.request.num_inference_steps == len(schedule)
    assert np.array_equal(take.frames(), plain_with(folder, class_name, {}, **PICTURE, **argument))
    assert harness.card.abilities.resumes
    for change in ({"num_inference_steps": 9}, {"scheduler": "euler"}, {"params": {"timesteps": [500]}}):
        with pytest.raises(InvalidRequest):
            harness.start(**PICTURE, **change)


def test_a_schedule_that_cannot_be_followed_is_refused_at_load(harness_of):
    harness, folder = harness_of(tiny.wan, timesteps=[900, 500])
    assert "flow_shift" not in harness.card.parameters
    mistakes = {
        "sigmas go up to 1": {"sigmas": [14.6, 1]},
        "These make 2 steps": {"sigmas": [1, 0.5], "defaults": {"num_inference_steps": 4}},
        "can't follow these": {"sigmas": [1, 0.5], "scheduler": {"name": DPM}},
    }
    for words, options in mistakes.items():
        with pytest.raises(InvalidModel, match=words):
            harness.load("mistaken", folder, **options)
