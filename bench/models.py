"""Real architectures with random weights, saved as diffusers folders. `toy` shrinks them, to try a script out."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import diffusers
import torch
import transformers

from farm.models.presets import DEMO_FOLDER

T5_XXL = {"vocab_size": 32128, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
UMT5_XXL = T5_XXL | {"vocab_size": 256384}
TOY_T5 = {"vocab_size": 64, "d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 1}
WAN22_VAE = {
    "base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "in_channels": 12, "out_channels": 12,
    "patch_size": 2, "scale_factor_spatial": 16, "latents_mean": [0.0] * 48, "latents_std": [1.0] * 48,
}  # fmt: skip
WAN_TRANSFORMERS = {
    "1.3b": {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    "5b": {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30, "in_channels": 48, "out_channels": 48},
    "14b": {},  # diffusers' defaults
}
TOY_WAN_TRANSFORMER = {"num_attention_heads": 1, "ffn_dim": 32, "num_layers": 2, "text_dim": 32}
TOY_WAN_VAE = {"base_dim": 4, "decoder_base_dim": 4, "num_res_blocks": 1}
TOY_FLUX_TRANSFORMER = {
    "num_layers": 1,
    "num_single_layers": 1,
    "num_attention_heads": 1,
    "joint_attention_dim": 32,
    "pooled_projection_dim": 32,
}
TOY_UNET = {"block_out_channels": [32] * 4, "cross_attention_dim": 32}


def _tokenizer(length=512):
    return transformers.AutoTokenizer.from_pretrained(DEMO_FOLDER / "tokenizer", model_max_length=length)


def _clip(kind, width, layers, *, toy):
    if toy:
        width = 32
        layers = 2
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    return kind(transformers.CLIPTextConfig(**sizes, num_hidden_layers=layers, num_attention_heads=max(1, width // 64)))


def _picture_vae(toy, **more):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    widths = [32] * 4 if toy else [128, 256, 512, 512]
    return diffusers.AutoencoderKL(**blocks, block_out_channels=widths, layers_per_block=2, **more)


def _euler():
    return diffusers.EulerDiscreteScheduler(
        beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012, steps_offset=1
    )


def wan(name, toy):
    text_encoder = UMT5_XXL
    transformer = WAN_TRANSFORMERS[name]
    vae = WAN22_VAE if name == "5b" else {}
    if toy:
        text_encoder = text_encoder | TOY_T5
        transformer = transformer | TOY_WAN_TRANSFORMER
        vae = vae | TOY_WAN_VAE
    return diffusers.WanPipeline(
        tokenizer=_tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**text_encoder)),
        transformer=diffusers.WanTransformer3DModel(**transformer),
        vae=diffusers.AutoencoderKLWan(**vae).float(),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        expand_timesteps=name == "5b",
    )


def flux(toy):
    t5 = T5_XXL | TOY_T5 if toy else T5_XXL
    transformer = TOY_FLUX_TRANSFORMER if toy else {}
    return diffusers.FluxPipeline(
        tokenizer=_tokenizer(77),
        text_encoder=_clip(transformers.CLIPTextModel, 768, 12, toy=toy),
        tokenizer_2=_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**t5, feed_forward_proj="gated-gelu")),
        transformer=diffusers.FluxTransformer2DModel(guidance_embeds=True, **transformer),
        vae=_picture_vae(toy, latent_channels=16, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    )


def sd15(toy):
    unet = TOY_UNET if toy else {"cross_attention_dim": 768}
    return diffusers.StableDiffusionPipeline(
        tokenizer=_tokenizer(77),
        text_encoder=_clip(transformers.CLIPTextModel, 768, 12, toy=toy),
        unet=diffusers.UNet2DConditionModel(sample_size=64, **unet),
        vae=_picture_vae(toy),
        scheduler=_euler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def sdxl(toy):
    """With the VAE that people use in half precision, which needs no widening."""
    channels = 32 if toy else 320
    first_text_width = 32 if toy else 768
    second_text_width = 32 if toy else 1280
    return diffusers.StableDiffusionXLPipeline(
        tokenizer=_tokenizer(77),
        text_encoder=_clip(transformers.CLIPTextModel, first_text_width, 12, toy=toy),
        tokenizer_2=_tokenizer(77),
        text_encoder_2=_clip(transformers.CLIPTextModelWithProjection, second_text_width, 32, toy=toy),
        unet=diffusers.UNet2DConditionModel(
            sample_size=128,
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
            block_out_channels=[channels, 2 * channels, 4 * channels],
            transformer_layers_per_block=(1, 1, 1) if toy else (1, 2, 10),
            attention_head_dim=[2, 2, 2] if toy else [5, 10, 20],
            cross_attention_dim=first_text_width + second_text_width,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=second_text_width + 6 * 256,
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
def models_folder(path):
    """The folder at `path`, which keeps its models for the next run, or else a temporary one."""
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(path or scratch)


def build(name, toy):
    if name in WAN_TRANSFORMERS:
        return wan(name, toy)
    return {"flux": flux, "sd15": sd15, "sdxl": sdxl}[name](toy)


def save(name, folder, toy):
    """Build a model and save it, unless it is there. Give it a process of its own: it sets torch's default dtype."""
    if (folder / "model_index.json").exists():
        return
    torch.manual_seed(0)
    torch.set_default_dtype(getattr(torch, dtype_of(name)))
    try:
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            pipeline = build(name, toy)
    finally:
        torch.set_default_dtype(torch.float32)
    _save_in_parallel(pipeline, folder)
    del pipeline
    torch.cuda.empty_cache()


def _save_in_parallel(pipeline, folder):
    def save_component(name):
        component = pipeline.components[name]
        if isinstance(component, torch.nn.Module):
            component.save_pretrained(folder / name, max_shard_size="2GB")
        elif component is not None:
            component.save_pretrained(folder / name)

    with ThreadPoolExecutor() as pool:
        list(pool.map(save_component, pipeline.components))
    pipeline.save_config(folder)
