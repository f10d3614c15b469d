"""Which ways to go faster a model may use on this worker. Each fallback is noted for the operator."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn

from farm.spec.card import Offload, Options
from farm_worker import blame
from farm_worker.calls import faults
from farm_worker.speed import kernels
from farm_worker.speed.rewrites import Kernels


@dataclass(frozen=True)
class Means:
    compile: bool
    kernels: Kernels
    """Those in FP8 are for `fast` alone."""
    attention: str | None
    """One of diffusers' own backends, in place of the farm's choice."""
    steady: bool
    """Its weights stay on a GPU, and in one place, from one call to the next."""


def choose_means(
    options: Options, compile: bool, offload: Offload, device: torch.device, note: Callable[[str], None]
) -> Means:
    if offload != "none" and not options.offload:
        moving = "each part moves there only while it runs" if offload == "model" else "they stream in layer by layer"
        note(f"The weights don't fit the GPU together, so {moving}.")
    compile = compile and offload in ("none", "model")
    attention, flash = options.attention, compile and kernels.is_hopper(device)
    if attention and (fault := _backend_fault(attention, device)):
        note(f"Not using the attention backend {attention}. {fault}")
        attention = None
    if flash and not attention and (fault := kernels.flash_fault(device)):
        note(f"Not using FlashAttention-3, which is faster on this GPU. {fault}")
        flash = False
    flash, steady = flash and not attention, offload == "none" and device.type == "cuda"
    fp8 = steady and options.fp8 and kernels.has_fp8(device)
    return Means(compile, Kernels(flash, fp8, fp8 and flash and options.fp8_attention), attention, steady)


def _backend_fault(name: str, device: torch.device) -> str | None:
    heads = torch.randn(3, 1, 256, 2, 64, generator=torch.Generator().manual_seed(0)).to(device)
    wanted = dispatch_attention_fn(*heads)
    try:
        with attention_backend(name):
            error = float((dispatch_attention_fn(*heads.bfloat16()) - wanted).norm() / wanted.norm())
    except Exception as cause:  # noqa: BLE001 - a missing package, or a kernel that refuses this device
        faults.raise_if_fatal(cause, device)
        return blame.describe(cause)
    return None if error < 0.1 else f"Its result is {error:.0%} off."
