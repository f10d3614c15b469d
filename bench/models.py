"""Real architectures with random weights, saved as diffusers folders. `toy` shrinks them, to try a script out."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import diffusers as d
import torch
import transformers as t

from farm.models.presets import DEMO_FOLDER

T5_XXL = {"vocab_size": 32128, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
UMT5_XXL = T5_XXL | {"vocab_size": 256384}
TOY_T5 = {"vocab_size": 64, "d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 1}
WAN22_VAE = {
    "base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "in_channels": 12, "out_channels": 12,
    "patch_size": 2, "scale_factor_spatial": 16, "latents_mean": [0.0] * 48, "latents_std": [1.0] * 48,
}  # fmt: skip
WANS = {
    "1.3b": ({"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}, {}),
    "5b": (
        {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30, "in_channels": 48, "out_channels": 48},
        WAN22_VAE,
    ),
    "14b": ({}, {}),
}


def _tokenizer(length=512):
    return t.AutoTokenizer.from_pretrained(DEMO_FOLDER / "tokenizer", model_max_length=length)


def _clip(kind, width, layers, toy):
    width, layers = (32, 2) if toy else (width, layers)
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    return kind(t.CLIPTextConfig(**sizes, num_hidden_layers=layers, num_attention_heads=max(1, width // 64)))


def _picture_vae(toy, **more):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    widths = [32] * 4 if toy else [128, 256, 512, 512]
    return d.AutoencoderKL(**blocks, block_out_channels=widths, layers_per_block=2, **more)


def _euler():
    return d.EulerDiscreteScheduler(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012, steps_offset=1)


def wan(name, toy):
    transformer, vae = WANS[name]
    if toy:
        transformer = transformer | {"num_attention_heads": 1, "ffn_dim": 32, "num_layers": 2, "text_dim": 32}
        vae = vae | {"base_dim": 4, "decoder_base_dim": 4, "num_res_blocks": 1}
    return d.WanPipeline(
        tokenizer=_tokenizer(),
        text_encoder=t.UMT5EncoderModel(t.UMT5Config(**UMT5_XXL | (TOY_T5 if toy else {}))),
        transformer=d.WanTransformer3DModel(**transformer),
        vae=d.AutoencoderKLWan(**vae).float(),
        scheduler=d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
        expand_timesteps=name == "5b",
    )


def flux(toy):
    small = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
    small |= {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    return d.FluxPipeline(
        tokenizer=_tokenizer(77),
        text_encoder=_clip(t.CLIPTextModel, 768, 12, toy),
        tokenizer_2=_tokenizer(),
        text_encoder_2=t.T5EncoderModel(t.T5Config(**T5_XXL | (TOY_T5 if toy else {}), feed_forward_proj="gated-gelu")),
        transformer=d.FluxTransformer2DModel(guidance_embeds=True, **(small if toy else {})),
        vae=_picture_vae(toy, latent_channels=16, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False),
        scheduler=d.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    )


def sd15(toy):
    return d.StableDiffusionPipeline(
        tokenizer=_tokenizer(77),
        text_encoder=_clip(t.CLIPTextModel, 768, 12, toy),
        unet=d.UNet2DConditionModel(
            sample_size=64,
            **({"block_out_channels": [32] * 4, "cross_attention_dim": 32} if toy else {"cross_attention_dim": 768}),
        ),
        vae=_picture_vae(toy),
        scheduler=_euler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def sdxl(toy):
    """With the VAE that people use in half precision, which needs no widening."""
    unit, depth, (small, large) = (32, (1, 1, 1), (32, 32)) if toy else (320, (1, 2, 10), (768, 1280))
    return d.StableDiffusionXLPipeline(
        tokenizer=_tokenizer(77),
        text_encoder=_clip(t.CLIPTextModel, small, 12, toy),
        tokenizer_2=_tokenizer(77),
        text_encoder_2=_clip(t.CLIPTextModelWithProjection, large, 32, toy),
        unet=d.UNet2DConditionModel(
            sample_size=128,
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
            block_out_channels=[unit, 2 * unit, 4 * unit],
            transformer_layers_per_block=depth,
            attention_head_dim=[2, 2, 2] if toy else [5, 10, 20],
            cross_attention_dim=small + large,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=large + 6 * 256,
        ),
        vae=_picture_vae(toy, force_upcast=False),
        scheduler=_euler(),
        add_watermarker=False,
    )


def dtype_of(name):
    return "float16" if name.startswith("sd") else "bfloat16"


def fresh_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@contextmanager
def shelf(path):
    """A folder that is named keeps its models for the next run."""
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(path or scratch)


def save(name, folder, toy):
    """Unless it is there. This changes torch's default dtype for a while, so give it a process of its own."""
    if (folder / "model_index.json").exists():
        return
    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, dtype_of(name)))
    try:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            pipeline = wan(name, toy) if name in WANS else {"flux": flux, "sd15": sd15, "sdxl": sdxl}[name](toy)
    finally:
        torch.set_default_dtype(torch.float32)

    def write(item):
        sharded = {"max_shard_size": "2GB"} if isinstance(item[1], torch.nn.Module) else {}
        item[1].save_pretrained(folder / item[0], **sharded)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, [item for item in pipeline.components.items() if item[1] is not None]))
    pipeline.save_config(folder)
    del pipeline
    torch.cuda.empty_cache()
