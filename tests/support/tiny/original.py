"""Gives tiny models the names that their makers' checkpoints use."""

import re

from safetensors.torch import load_file, save_file

UNET = {
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"^time_embedding.linear_(\d)": lambda found: f"time_embed.{2 * int(found[1]) - 2}",
    r"(resnets.\d).norm1": r"\1.in_layers.0",
    r"(resnets.\d).norm2": r"\1.out_layers.0",
    r"conv1": "in_layers.2",
    r"conv2": "out_layers.3",
    r"time_emb_proj": "emb_layers.1",
    r"conv_shortcut": "skip_connection",
    r"down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    r"down_blocks.(\d).(\w+).0": lambda found: f"input_blocks.{2 * int(found[1]) + 1}.{int(found[2] == 'attentions')}",
    r"mid_block.(\w+).(\d)": lambda found: f"middle_block.{2 * int(found[2]) + (found[1] == 'attentions')}",
    r"up_blocks.0.upsamplers.0": "output_blocks.1.2",
    r"up_blocks.(\d).(\w+).(\d)": lambda found: (
        f"output_blocks.{2 * int(found[1]) + int(found[3])}.{int(found[2] == 'attentions')}"
    ),
}
VAE = {
    r"conv_norm_out": "norm_out",
    r"conv_shortcut": "nin_shortcut",
    r"mid_block.resnets.(\d)": lambda found: f"mid.block_{int(found[1]) + 1}",
    r"mid_block.attentions.0": "mid.attn_1",
    r"group_norm": "norm",
    r"to_out.0": "proj_out",
    r"to_([qkv])": r"\1",
    r"down_blocks": "down",
    r"up_blocks.(\d)": lambda found: f"up.{1 - int(found[1])}",
    r"resnets": "block",
    r"samplers.0": "sample",
}
WAN = {
    r"condition_embedder.(time|text)_embedder.linear_(\d)": lambda found: (
        f"{found[1]}_embedding.{2 * int(found[2]) - 2}"
    ),
    r"condition_embedder.time_proj": "time_projection.1",
    r"condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    r"condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    r"condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    r"condition_embedder.image_embedder.norm2": "img_emb.proj.4",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"^proj_out": "head.head",
    r"proj_in": "before_proj",
    r"proj_out": "after_proj",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out.0": "o",
    r"to_([qkv])": r"\1",
    r"add_([kv])_proj": r"\1_img",
    r"norm_added_k": "norm_k_img",
    r"net.0.proj": "0",
    r"net.2": "2",
    r"norm2": "norm3",
}
PARTS = {
    "unet": ("model.diffusion_model", UNET),
    "vae": ("first_stage_model", VAE),
    "text_encoder": ("cond_stage_model.transformer.text_model", {}),
}


def renamed(tensors, renames):
    result = {}
    for name, tensor in tensors.items():
        for old, new in renames.items():
            name = re.sub(old, new, name)
        result[name] = tensor
    return result


def checkpoint(folder, path):
    """Write the tiny Stable Diffusion as one file."""
    weights = {}
    for part, (prefix, renames) in PARTS.items():
        tensors = renamed(load_file(next((folder / part).glob("*.safetensors"))), renames)
        weights |= {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
    save_file(weights, path)
    return path
