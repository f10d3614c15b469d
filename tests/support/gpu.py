"""What the GPU tests share: plain diffusers on the GPU, a model of a real width, and views of the GPU's memory."""

import gc
from contextlib import contextmanager

import diffusers
import torch
from safetensors.torch import load_file

from farm_worker import protocol
from tests.support import tiny
from tests.support.engine_harness import EngineHarness

DEVICE = "cuda"
ATTENTION_GATE = 2
"""Its row in a Wan block's table of shifts, scales and gates."""


def wide_wan(layers):
    """Wide enough for FlashAttention-3 and FP8, at 50 MB a layer.

    With random weights, attention is so even and so faint that a wrong kernel wouldn't show. Here it is neither.
    """
    pipeline = tiny.wan()
    pipeline.transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=8, attention_head_dim=128, ffn_dim=2048, text_dim=48, freq_dim=32, num_layers=layers
    )
    for block in pipeline.transformer.blocks:
        block.attn1.norm_q.weight.data *= 3
        block.scale_shift_table.data[:, ATTENTION_GATE] += 3
    return pipeline


@contextmanager
def gpu_engine(source, scratch, **options):
    """An engine with one model. It leaves nothing on the GPU for the next test."""
    engine = EngineHarness(source, scratch, device=DEVICE, **options)
    try:
        yield engine
    finally:
        for name in places(engine):
            engine.engine.obey(protocol.Unload(name))


def places(engine):
    """Where the engine last said that each model is."""
    return [report for report in engine.reports if isinstance(report, protocol.Holding)][-1].models


def latents(engine, **job):
    return latents_of(engine.start(**job, format="latents"))


def latents_of(take):
    return load_file(take.file())["latents"].float()


def load_plain(folder, dtype=torch.float32):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(DEVICE)


def plain_latents(pipeline, seed, **job):
    generator = torch.Generator().manual_seed(seed)
    return pipeline(**job, generator=generator, output_type="latent")[0].float().cpu()


def plain_frames(pipeline, seed, **job):
    """Frames by height by width by RGB, in levels from 0 to 255."""
    generator = torch.Generator().manual_seed(seed)
    (output,) = pipeline(**job, generator=generator, output_type="np")[0]
    return (output.reshape(-1, *output.shape[-3:]) * 255).round()


def allocated_bytes():
    gc.collect()
    return torch.cuda.memory_allocated()


@contextmanager
def memory_limited_to(more_bytes):
    """Let this process allocate only so much more, as on a small card."""
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_allocated() + more_bytes
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties().total_memory)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
