"""Transformers that tests use both in a pipeline and alone. Each takes changes to its config."""

import diffusers

FLUX = {
    "in_channels": 4,
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 16,
    "num_attention_heads": 2,
    "joint_attention_dim": 16,
}
LTX = {"in_channels": 8, "out_channels": 8, "attention_head_dim": 8, "num_layers": 1, "caption_channels": 16}


def flux(**changes):
    config = FLUX | {"pooled_projection_dim": 16, "axes_dims_rope": [4, 4, 8]}
    return diffusers.FluxTransformer2DModel(**config | changes)


def flux2(**changes):
    config = FLUX | {"axes_dims_rope": (4, 4, 4, 4), "guidance_embeds": False}
    return diffusers.Flux2Transformer2DModel(**config | changes)


def qwen_image(**changes):
    config = {
        "in_channels": 16,
        "out_channels": 4,
        "num_layers": 1,
        "attention_head_dim": 16,
        "num_attention_heads": 2,
        "joint_attention_dim": 16,
        "axes_dims_rope": (8, 4, 4),
    }
    return diffusers.QwenImageTransformer2DModel(**config | changes)


def ltx(**changes):
    config = LTX | {"num_attention_heads": 4, "cross_attention_dim": 32}
    return diffusers.LTXVideoTransformer3DModel(**config | changes)


def ltx2(**changes):
    config = LTX | {
        "num_attention_heads": 2,
        "cross_attention_dim": 16,
        "audio_in_channels": 8,
        "audio_out_channels": 8,
        "audio_num_attention_heads": 2,
        "audio_attention_head_dim": 4,
        "audio_cross_attention_dim": 8,
    }
    return diffusers.LTX2VideoTransformer3DModel(**config | changes)
