"""Writes the tiny Stable Diffusion as one checkpoint, under the names that such files use."""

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
PARTS = {
    "unet": ("model.diffusion_model", UNET),
    "vae": ("first_stage_model", VAE),
    "text_encoder": ("cond_stage_model.transformer.text_model", {}),
}


def checkpoint(folder, path):
    weights = {}
    for part, (prefix, renames) in PARTS.items():
        for name, tensor in load_file(next((folder / part).glob("*.safetensors"))).items():
            for old, new in renames.items():
                name = re.sub(old, new, name)
            weights[f"{prefix}.{name}"] = tensor
    save_file(weights, path)
    return path
