"""A few blocks of each family's denoiser, at full width, and the arguments of a usual call.

Each function builds on torch's default device. Blocks of one kind share their weights,
which saves memory and is no quicker: each is far larger than the GPU's cache. A toy has few tokens.
"""

import diffusers
import torch

from bench.models import WAN_TRANSFORMERS

PROMPT_TOKENS = 100
"""Of a prompt that is padded, this many are visible."""


def _random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def _timestep(value=500.0, rows=1):
    return torch.full((rows,), value, dtype=torch.float32)


def _mask(tokens, visible=PROMPT_TOKENS):
    return torch.arange(tokens)[None] < visible


def _ids(tokens, axes):
    return torch.randint(64, (tokens, axes)).float()


def repeat_first(blocks, depth):
    while len(blocks) < depth:
        blocks.insert(0, blocks[0])


def _wan(name, latents):
    model = diffusers.WanTransformer3DModel(**WAN_TRANSFORMERS[name] | {"num_layers": 1})
    repeat_first(model.blocks, 4)
    return model, {"hidden_states": latents, "timestep": _timestep(), "encoder_hidden_states": _random(1, 512, 4096)}


def small_wan(toy):
    """832x480x81."""
    return _wan("1.3b", _random(1, 16, 1, 4, 4) if toy else _random(1, 16, 21, 60, 104))


def middle_wan(toy):
    """1280x704x121."""
    return _wan("5b", _random(1, 48, 1, 4, 4) if toy else _random(1, 48, 31, 44, 80))


def large_wan(toy):
    """832x480x81."""
    return _wan("14b", _random(1, 16, 1, 4, 4) if toy else _random(1, 16, 21, 60, 104))


def hunyuan_video_15(toy):
    """848x480x121, from text. Its mask is tokens by tokens."""
    model = diffusers.HunyuanVideo15Transformer3DModel(num_layers=1)
    repeat_first(model.transformer_blocks, 4)
    return model, {
        "hidden_states": _random(1, 65, 1, 4, 4) if toy else _random(1, 65, 31, 30, 53),
        "timestep": _timestep().bfloat16(),
        "encoder_hidden_states": _random(1, 1000, 3584),
        "encoder_attention_mask": _mask(1000),
        "encoder_hidden_states_2": _random(1, 256, 1472),
        "encoder_attention_mask_2": _mask(256, visible=0),
        "image_embeds": _random(1, 729, 1152).zero_(),
    }


def ltx_2(toy):
    """1280x704x121, with sound."""
    frames, height, width = (2, 2, 2) if toy else (16, 22, 40)
    model = diffusers.LTX2VideoTransformer3DModel(num_layers=1, rope_type="split")
    repeat_first(model.transformer_blocks, 8)
    return model, {
        "hidden_states": _random(1, frames * height * width, 128),
        "audio_hidden_states": _random(1, 126, 128),
        "encoder_hidden_states": _random(1, 1024, 3840),
        "audio_encoder_hidden_states": _random(1, 1024, 3840),
        "timestep": _timestep(),
        "encoder_attention_mask": _mask(1024),
        "audio_encoder_attention_mask": _mask(1024),
        "num_frames": frames,
        "height": height,
        "width": width,
        "audio_num_frames": 126,
    }


def cogvideox(toy):
    """The 5B at 720x480x49."""
    frames, height, width = (1, 4, 4) if toy else (13, 60, 90)
    model = diffusers.CogVideoXTransformer3DModel(
        num_layers=1, num_attention_heads=48, use_rotary_positional_embeddings=True
    )
    repeat_first(model.transformer_blocks, 6)
    angles = _ids(frames * height * width // 4, 32).repeat_interleave(2, 1)
    return model, {
        "hidden_states": _random(1, frames, 16, height, width),
        "encoder_hidden_states": _random(1, 226, 4096),
        "timestep": _timestep(),
        "image_rotary_emb": (angles.cos(), angles.sin()),
    }


def flux_1(toy):
    """1024x1024."""
    tokens = 16 if toy else 4096
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1)
    repeat_first(model.transformer_blocks, 4)
    repeat_first(model.single_transformer_blocks, 8)
    return model, {
        "hidden_states": _random(1, tokens, 64),
        "encoder_hidden_states": _random(1, 512, 4096),
        "pooled_projections": _random(1, 768),
        "timestep": _timestep(0.5),
        "img_ids": _ids(tokens, 3),
        "txt_ids": _ids(512, 3),
    }


def flux_2(toy):
    """1024x1024."""
    tokens = 16 if toy else 4096
    heads = 8 if toy else 48
    model = diffusers.Flux2Transformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=heads)
    repeat_first(model.single_transformer_blocks, 6)
    return model, {
        "hidden_states": _random(1, tokens, 128),
        "encoder_hidden_states": _random(1, 512, 15360),
        "timestep": _timestep(0.5),
        "guidance": _timestep(4.0),
        "img_ids": _ids(tokens, 4),
        "txt_ids": _ids(512, 4),
    }


def qwen_image(toy):
    """1328x1328."""
    side = 4 if toy else 83
    model = diffusers.QwenImageTransformer2DModel(num_layers=1)
    repeat_first(model.transformer_blocks, 12)
    return model, {
        "hidden_states": _random(1, side * side, 64),
        "encoder_hidden_states": _random(1, PROMPT_TOKENS, 3584),
        "timestep": _timestep(0.5),
        "img_shapes": [[(1, side, side)]],
    }


def z_image(toy):
    """1024x1024."""
    side = 8 if toy else 128
    model = diffusers.ZImageTransformer2DModel(n_layers=1, n_refiner_layers=1)
    repeat_first(model.layers, 15)
    return model, {"x": [_random(16, 1, side, side)], "t": _timestep(0.5), "cap_feats": [_random(PROMPT_TOKENS, 2560)]}


def krea_2(toy):
    """1024x1024. Its mask hides keys in the middle."""
    tokens = 16 if toy else 4096
    text_blocks = {"num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}
    model = diffusers.Krea2Transformer2DModel(num_layers=1, **text_blocks)
    repeat_first(model.transformer_blocks, 12)
    return model, {
        "hidden_states": _random(1, tokens, 64),
        "encoder_hidden_states": _random(1, 512, 12, 2560),
        "timestep": _timestep(0.5),
        "position_ids": _ids(512 + tokens, 3),
        "encoder_attention_mask": _mask(512),
    }


def sd_35(toy):
    """The large one at 1024x1024, with guidance."""
    side = 8 if toy else 128
    model = diffusers.SD3Transformer2DModel(
        num_layers=2, num_attention_heads=38, caption_projection_dim=2432, qk_norm="rms_norm"
    )
    repeat_first(model.transformer_blocks, 12)
    return model, {
        "hidden_states": _random(2, 16, side, side),
        "encoder_hidden_states": _random(2, 333, 4096),
        "pooled_projections": _random(2, 2048),
        "timestep": _timestep(rows=2),
    }


FAMILIES = {
    "hunyuan-video-1.5": hunyuan_video_15,
    "ltx-2": ltx_2,
    "z-image": z_image,
    "flux.1": flux_1,
    "qwen-image": qwen_image,
    "krea-2": krea_2,
    "flux.2": flux_2,
    "sd3.5": sd_35,
    "wan-1.3b": small_wan,
    "cogvideox": cogvideox,
    "wan-5b": middle_wan,
    "wan-14b": large_wan,
}
"""Those that take longest to compile come first."""
