"""A tiny model for each preset, with the classes, the index and the scheduler of its repository.

Their VAEs shrink far more than the real ones do, so that a preset's default size has few tokens. Those for video
decode to grey, which takes a third of the memory.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import diffusers
import torch
import transformers

from farm.models import presets
from farm.spec.card import BoundLora, Options
from tests.support import tiny
from tests.support.tiny.parts import LAYERS, image_vae

WAN = {
    "num_attention_heads": 1,
    "attention_head_dim": 12,
    "text_dim": 48,
    "freq_dim": 8,
    "ffn_dim": 8,
    "num_layers": 1,
}
EXPERTS = {"high": "transformer", "low": "transformer_2"}
FLUX_SCHEDULER = {"shift": 3.0, "use_dynamic_shifting": True}
QWEN_SCHEDULER = {"use_dynamic_shifting": True, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
SDXL_SCHEDULER = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "steps_offset": 1,
    "timestep_spacing": "leading",
}


def _rebuilt(pipeline, **changes):
    settings = {name: value for name, value in pipeline.config.items() if not name.startswith("_")}
    return type(pipeline)(**settings | pipeline.components | changes)


def _wan_vae(patch, halves_time):
    """`halves_time` says that of each level which halves the picture's sides."""
    levels = min(len(halves_time), 4)
    return diffusers.AutoencoderKLWan(
        base_dim=2,
        dim_mult=[1] * (levels + 1),
        num_res_blocks=1,
        temperal_downsample=halves_time,
        in_channels=3 * patch**2,
        out_channels=patch**2,
        patch_size=patch,
        scale_factor_temporal=2 ** sum(halves_time),
        scale_factor_spatial=patch * 2**levels,
    )


def _wan(kind, shift, *, experts=1, in_channels=16, **index):
    """Wan's encoder takes four frames at a time, so only a model that encodes none can shrink time further."""
    vae = _wan_vae(8, [kind is diffusers.WanPipeline, True, True])
    names = list(EXPERTS.values())[:experts]
    denoisers = {name: diffusers.WanTransformer3DModel(**WAN, in_channels=in_channels) for name in names}
    return kind(**tiny.wan_parts(shift) | {"vae": vae}, **denoisers, **index)


def _vace():
    """Its pipeline takes the VAE's scale from the length of this list, whose last two entries stand for the patch."""
    vae = _wan_vae(4, [False, False, True, True, False, False])
    mask_channels = vae.config.scale_factor_spatial**2
    settings = WAN | {"num_layers": 2, "vace_layers": [0, 1], "vace_in_channels": 32 + mask_channels}
    transformer = diffusers.WanVACETransformer3DModel(**settings)
    return diffusers.WanVACEPipeline(**tiny.wan_parts(3.0) | {"vae": vae}, transformer=transformer)


def _ltx():
    text = LAYERS | {"layer_types": ["full_attention"], "vocab_size": 40, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.Gemma4UnifiedConfig(text_config=text)
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=8,
        block_out_channels=(16, 32, 64, 128),
        decoder_block_out_channels=(4, 8, 16),
        upsample_residual=(False,) * 3,
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 4,
        decoder_spatial_padding_mode="zeros",
        out_channels=1,
        patch_size=8,
        spatial_compression_ratio=64,
        temporal_compression_ratio=8,
    )
    return _rebuilt(tiny.ltx2(), text_encoder=transformers.Gemma4UnifiedForConditionalGeneration(config), vae=vae)


def _picture_vae(channels, levels, kind=diffusers.AutoencoderKL, **more):
    return image_vae(channels, kind, widths=(2,) * (levels + 1), mid_block_add_attention=False, **more)


def _flux(*, guided):
    """Its default size is 128 times the VAE's scale, so that must be the real 8."""
    pipeline = tiny.flux()
    changes = {"num_attention_heads": 1, "num_single_layers": 0, "guidance_embeds": guided}
    return _rebuilt(
        pipeline,
        vae=_picture_vae(1, 3, shift_factor=0.1),
        transformer=type(pipeline.transformer).from_config(pipeline.transformer.config, **changes),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**FLUX_SCHEDULER if guided else {}),
    )


def _klein():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**FLUX_SCHEDULER)
    return _rebuilt(tiny.flux2(), vae=_picture_vae(1, 5, diffusers.AutoencoderKLFlux2), scheduler=scheduler)


def _z_image():
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return _rebuilt(tiny.z_image(), vae=_picture_vae(16, 5, shift_factor=0.1), scheduler=scheduler)


def _qwen_image():
    pipeline = tiny.qwen_image()
    levels = {"base_dim": 2, "dim_mult": [1] * 6, "temperal_downsample": [False] * 5}
    return _rebuilt(
        pipeline,
        vae=type(pipeline.vae).from_config(pipeline.vae.config, **levels),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**QWEN_SCHEDULER),
    )


def _sdxl():
    return _rebuilt(tiny.sdxl(), vae=_picture_vae(4, 6), scheduler=diffusers.EulerDiscreteScheduler(**SDXL_SCHEDULER))


class StandIn(NamedTuple):
    build: Callable
    index: dict = {}
    """Where the repository's index differs from the one that diffusers writes."""


wan_5b = partial(_wan, diffusers.WanPipeline, 5.0, expand_timesteps=True)
wan_a14b = partial(_wan, diffusers.WanPipeline, 3.0, experts=2, boundary_ratio=0.875)
wan_a14b_i2v = partial(_wan, diffusers.WanImageToVideoPipeline, 3.0, experts=2, in_channels=36, boundary_ratio=0.9)
LTX_EXTRAS = {
    "prompt_enhancer": ["transformers", "Gemma4ForConditionalGeneration"],
    "processor": ["transformers", "Gemma4Processor"],
    "diffusion_decoder": ["diffusers", "LTX2VideoDiffusionDecoderModel"],
}
STAND_INS = {
    "wan2.2-5b": StandIn(wan_5b),
    "fastwan2.2-5b": StandIn(wan_5b, {"_class_name": "WanDMDPipeline"}),
    "wan2.1-1.3b": StandIn(partial(_wan, diffusers.WanPipeline, 3.0)),
    "wan2.1-vace-1.3b": StandIn(_vace),
    "wan2.2-a14b": StandIn(wan_a14b),
    "wan2.2-a14b-i2v": StandIn(wan_a14b_i2v),
    "wan2.2-a14b-4step": StandIn(wan_a14b),
    "wan2.2-a14b-i2v-4step": StandIn(wan_a14b_i2v),
    "ltx-2.5": StandIn(_ltx, LTX_EXTRAS),
    "z-image-turbo": StandIn(_z_image),
    "flux.1-dev": StandIn(partial(_flux, guided=True)),
    "flux.1-schnell": StandIn(partial(_flux, guided=False)),
    "flux.2-klein-4b": StandIn(_klein),
    "qwen-image": StandIn(_qwen_image),
    "sdxl": StandIn(_sdxl),
}
OPTIONS = {model.name: model.options for model in presets.presets() if model.source not in presets.BUILT_IN_SOURCES}


def saved_preset(name, folder, *, blank=False):
    """Write a preset's tiny model. Returns its folder, and the preset's options with tiny files for its LoRAs.

    A `blank` one draws plain grey, which encodes many times as fast as noise. A NaN still comes through.
    """
    options: Options = OPTIONS[name]
    stand_in = STAND_INS[name]
    torch.manual_seed(0)
    pipeline = stand_in.build()
    if blank:
        for parameter in pipeline.vae.decoder.conv_out.parameters():
            torch.nn.init.zeros_(parameter)
    source = folder / "model"
    pipeline.save_pretrained(source, variant=options.variant)
    index_file = source / "model_index.json"
    index_file.write_text(json.dumps(json.loads(index_file.read_text()) | stand_in.index))
    given = options.model_dump(mode="json", exclude_unset=True)
    if options.loras:
        given["loras"] = [_tiny_lora(lora, pipeline, folder) for lora in options.loras]
    return source, given


def _tiny_lora(lora: BoundLora, pipeline, folder):
    expert = pipeline.components[EXPERTS[lora.expert]]
    file = tiny.lora_file(folder / f"{lora.expert}.safetensors", {"transformer": expert}, seed=len(lora.expert))
    return lora.model_dump(exclude_unset=True) | {"source": str(file)}
