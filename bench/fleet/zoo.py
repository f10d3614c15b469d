"""The models of the GPU benchmarks: real architectures with random weights."""

import torch
from diffusers import AutoencoderKL, EulerDiscreteScheduler, StableDiffusionXLPipeline, UNet2DConditionModel
from transformers import AutoTokenizer, CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from bench import models
from farm.models.presets import DEMO_FOLDER


def _clip(width, layers):
    heads = max(1, width // 64)
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    return CLIPTextConfig(**sizes, num_hidden_layers=layers, num_attention_heads=heads)


def sdxl(folder, toy):
    unit, depth, (small, large) = (32, (1, 1, 1), (32, 32)) if toy else (320, (1, 2, 10), (768, 1280))
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        parts = {
            "text_encoder": CLIPTextModel(_clip(small, 2 if toy else 12)),
            "text_encoder_2": CLIPTextModelWithProjection(_clip(large, 2 if toy else 32)),
            "unet": UNet2DConditionModel(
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
            "vae": AutoencoderKL(
                down_block_types=["DownEncoderBlock2D"] * 4,
                up_block_types=["UpDecoderBlock2D"] * 4,
                block_out_channels=[32] * 4 if toy else [128, 256, 512, 512],
                layers_per_block=2,
                force_upcast=False,
            ),
        }
    tokenizer = AutoTokenizer.from_pretrained(DEMO_FOLDER / "tokenizer", model_max_length=77)
    StableDiffusionXLPipeline(
        **{name: part.to(torch.bfloat16) for name, part in parts.items()},
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        scheduler=EulerDiscreteScheduler(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012),
        add_watermarker=False,
    ).save_pretrained(folder, max_shard_size="2GB")


def save(name, folder, toy):
    """To be called in a process of its own, which leaves nothing on the GPU."""
    if name == "wan-1.3b-light":  # so that a dozen spare workers fit on one card
        models.UMT5_XXL.update(vocab_size=64, num_layers=1)
    if name == "sdxl":
        sdxl(folder, toy)
    else:
        models.save(name.split("-")[1], folder, toy)
    return str(folder)
