"""The few-step presets, against their makers' samplers written out by hand."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from diffusers import LTX2Pipeline, WanPipeline
from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES
from safetensors.torch import load_file

from tests.support.engine_harness import EngineHarness
from tests.support.tiny.presets import EXPERTS, saved_preset

pytestmark = pytest.mark.slow

SEED = 5
CALL = {"prompt": "a red circle", "width": 128, "height": 128, "num_frames": 9}


def loaded(name, folder):
    source, options = saved_preset(name, folder)
    return EngineHarness(source, folder / "work", **options), source


def latents_of(harness):
    [latents] = load_file(harness.start(**CALL, seed=SEED, quality="exact", format="latents").file()).values()
    return latents


def training_sigmas(shift):
    """The noise levels of the timesteps from 1000 down to 1."""
    plain = torch.arange(1000, 0, -1, dtype=torch.float64) / 1000
    return shift * plain / (1 + (shift - 1) * plain)


def lightx2v_sigmas():
    return [training_sigmas(5)[1000 - step].item() for step in (1000, 750, 500, 250)]


@torch.no_grad()
def velocity(stock, expert, latents, timestep):
    text, _ = stock.encode_prompt(CALL["prompt"], do_classifier_free_guidance=False, max_sequence_length=512)
    return expert(latents, torch.tensor([timestep]), text).sample


@torch.no_grad()
def merge(expert, file):
    lora = load_file(file)
    for name, down in lora.items():
        if name.endswith(".lora_A.weight"):
            layer = expert.get_submodule(name.removeprefix("transformer.").removesuffix(".lora_A.weight"))
            layer.weight += lora[name.replace("lora_A", "lora_B")] @ down


def test_fastwan_predicts_the_clean_video_and_adds_fresh_noise(tmp_path):
    harness, source = loaded("fastwan2.2-5b", tmp_path)
    rendered = latents_of(harness)

    stock = WanPipeline.from_pretrained(source)
    table = training_sigmas(8)
    generator = torch.Generator().manual_seed(SEED)
    clean = torch.zeros_like(rendered)
    for timestep in (1000, 757, 522):
        sigma = table[(1000 * table - timestep).abs().argmin()].item()
        noisy = (1 - sigma) * clean + sigma * torch.randn(clean.shape, generator=generator)
        clean = noisy - sigma * velocity(stock, stock.transformer, noisy, timestep)
    torch.testing.assert_close(rendered, clean)


def test_wan_in_four_steps_is_euler_on_the_experts_with_their_loras(tmp_path):
    harness, source = loaded("wan2.2-a14b-4step", tmp_path)
    rendered = latents_of(harness)

    stock = WanPipeline.from_pretrained(source)
    for expert, component in EXPERTS.items():
        merge(stock.components[component], tmp_path / f"{expert}.safetensors")
    latents = torch.randn(rendered.shape, generator=torch.Generator().manual_seed(SEED))
    for step, (sigma, next_sigma) in enumerate(pairwise([*lightx2v_sigmas(), 0])):
        expert = stock.transformer if step < 2 else stock.transformer_2
        latents = latents + (next_sigma - sigma) * velocity(stock, expert, latents, 1000 * sigma)
    torch.testing.assert_close(rendered, latents, atol=1e-4, rtol=1e-4)


def test_wan_in_four_steps_from_a_picture_calls_each_expert_twice(tmp_path):
    harness, _ = loaded("wan2.2-a14b-i2v-4step", tmp_path)
    timesteps = {"high": [], "low": []}
    for expert, component in EXPERTS.items():
        embedder = harness.pipeline.components[component].condition_embedder
        embedder.register_forward_pre_hook(lambda _, args, expert=expert: timesteps[expert].append(args[0].item()))
    harness.render(**CALL, opening=("image", np.zeros((1, 128, 128, 3), np.uint8)), quality="exact")
    wanted = [1000 * sigma for sigma in lightx2v_sigmas()]
    assert timesteps == {"high": pytest.approx(wanted[:2]), "low": pytest.approx(wanted[2:])}


def test_ltx_gives_what_its_model_cards_quick_start_gives(tmp_path):
    harness, source = loaded("ltx-2.5", tmp_path)
    take = harness.start(**CALL, seed=SEED, quality="exact")

    stock = LTX2Pipeline.from_pretrained(source, prompt_enhancer=None, processor=None)
    unguided = {"guidance_scale": 1.0, "stg_scale": 0.0, "modality_scale": 1.0}
    unguided |= {f"audio_{name}": value for name, value in unguided.items()}
    generator = torch.Generator().manual_seed(SEED)
    result = stock(**CALL, **unguided, frame_rate=24.0, sigmas=DISTILLED_SIGMA_VALUES, generator=generator)
    assert np.array_equal(take.frames()[..., 0], np.stack(result.frames[0]))  # its tiny VAE decodes to grey
    assert take.task.computed == 8
