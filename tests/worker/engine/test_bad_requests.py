"""A request that can't work, or that would be unbounded work, is refused before any denoiser call."""

import numpy as np
import pytest
import torch

from farm.models.presets import DEMO_SOURCE
from farm_worker.protocol import Ended
from tests.support import tiny
from tests.support.engine_harness import EngineHarness

JOB = {"prompt": "a red circle moving left", "num_inference_steps": 3}


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    return EngineHarness(DEMO_SOURCE, tmp_path_factory.mktemp("work"), limits={"pixels": 128 * 128})


def refusal(take):
    take.finish()
    [ended] = take.reports(Ended)
    assert (ended.how, ended.cause.code) == ("failed", "invalid_request")
    assert take.task.computed == 0
    return ended.cause.message


def latents_like(harness):
    config = harness.pipeline.transformer.config
    side = 128 // harness.pipeline.vae_scale_factor_spatial
    return torch.zeros(1, config.in_channels, 5, side, side)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e300])
@pytest.mark.parametrize("name", ["latents", "negative_prompt_embeds"])
def test_a_tensor_with_one_non_finite_value(harness, name, value):
    tensor = latents_like(harness).double()
    tensor.view(-1)[7] = value
    message = refusal(harness.start(**JOB, inputs={name: {name: tensor}}))
    assert message.startswith(f"inputs.{name}")
    assert "finite" in message


def test_finite_latents_are_rendered(harness):
    latents = latents_like(harness).normal_(generator=torch.Generator().manual_seed(0))
    assert np.any(harness.render(**JOB, inputs={"latents": {"latents": latents}}))


@pytest.mark.parametrize("shift", [1e-60, 1e60])
def test_a_shift_that_spoils_the_schedule(harness, shift):
    assert "flow_shift" in refusal(harness.start(**JOB, params={"flow_shift": shift}))


def test_noise_levels_that_make_a_non_finite_schedule(harness_of):
    harness, _ = harness_of(tiny.flux)
    message = refusal(harness.start(prompt="red", width=32, height=32, params={"sigmas": [1e300, 0.5]}))
    assert message.startswith("params.sigmas")


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("latents", {"latents": (1, 16, 5, 256, 256)}),
        ("negative_prompt_embeds", {"embeds": (1, 40_000, 1)}),
        ("negative_prompt_embeds", {"embeds": (100, 1, 1)}),
        ("negative_prompt_embeds", {f"negative_prompt_embeds.{row}": (1, 1) for row in range(100)}),
        ("latents", {f"latents.{row}": (1,) for row in range(2000)}),
    ],
)
def test_tensors_that_would_be_unbounded_work(harness, name, shapes):
    tensors = {key: torch.zeros(shape, dtype=torch.float16) for key, shape in shapes.items()}
    assert "limit" in refusal(harness.start(**JOB, inputs={name: tensors}))
