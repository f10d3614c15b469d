"""One rank of a split call, on a Wan transformer with random weights."""

from dataclasses import replace

import diffusers
import torch

from bench.models import WAN_TRANSFORMERS
from bench.speed.call_timing import DEVICE
from farm_worker.calls.call import Call, Denoiser, Position
from farm_worker.speed import attention, fp8
from farm_worker.speed.executor import LocalExecutor
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.verifying.verifier import Verifier

TOY = {"num_attention_heads": 4, "attention_head_dim": 32, "ffn_dim": 512, "num_layers": 2}
LATE_STEP = Position(step=25, steps=50)
"""Sparse attention leaves the first steps dense."""


def recipe_of(quality, *, compiled=True):
    kernel = next((name for name, kernel in attention.KERNELS.items() if kernel.runs_on(DEVICE)), None)
    lossless = Recipe(compiled=compiled, rewrites=compiled, attention_kernel=kernel)
    if quality == "lossless":
        return lossless
    in_fp8 = fp8.runs_on(DEVICE)
    return replace(lossless, fp8_linear=in_fp8, fp8_attention=in_fp8, sparse_attention=compiled)


def build_wan(name, **changes):
    """Every rank builds the same weights."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16 if DEVICE.type == "cuda" else torch.float32)
    with DEVICE:
        model = diffusers.WanTransformer3DModel(**WAN_TRANSFORMERS[name] | changes)
    torch.set_default_dtype(torch.float32)
    return model.eval().requires_grad_(False)


def depth_of(name):
    return WAN_TRANSFORMERS[name].get("num_layers", 40)


def call_of(model, frames, height, width):
    """The sides are the latents'."""
    generator = torch.Generator().manual_seed(0)
    dtype = model.proj_out.weight.dtype

    def random(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE, dtype)

    arguments = {
        "hidden_states": random(1, model.config.in_channels, frames, height, width),
        "timestep": torch.tensor([500.0], device=DEVICE),
        "encoder_hidden_states": random(1, 512, model.config.text_dim),
        "return_dict": False,
    }
    if model.config.image_dim:
        arguments["encoder_hidden_states_image"] = random(1, 257, model.config.image_dim)
    denoiser = Denoiser("transformer", type(model).__name__, (), DEVICE.type)
    return Call(denoiser, (), arguments, None, LATE_STEP, 0)


class _NoLoras:
    def remove_loras(self):
        return


def executor_of(model, publish=lambda verdict: None):
    verifier = Verifier("random", DEVICE, publish, note=print, pulse=lambda: None)
    return LocalExecutor({"transformer": model}, _NoLoras(), verifier, note=print)
