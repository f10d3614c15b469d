"""The names that models' makers gave their layers, which most LoRAs use, and diffusers' names for the same.

A table's rules apply in order, each to whole words. A dot stands for an underscore too, since kohya's files
have only those. `{a,b}` is one layer of the makers' whose outputs diffusers deals out to two, in that order.
"""

import re
from typing import Any

Renames = dict[str, str]

QKV = "{to_q,to_k,to_v}"
ADDED_QKV = "{add_q_proj,add_k_proj,add_v_proj}"

EVERY_MODEL = {
    "processor.": "",
    "to_out$": "to_out.0",
}
TEXT_ENCODER = {
    "^text_model.": "",
    "to_([qkv])$": r"\1_proj",
    "to_out.0$": "out_proj",
}
WAN = {
    "^time_embedding.0": "condition_embedder.time_embedder.linear_1",
    "^time_embedding.2": "condition_embedder.time_embedder.linear_2",
    "^text_embedding.0": "condition_embedder.text_embedder.linear_1",
    "^text_embedding.2": "condition_embedder.text_embedder.linear_2",
    "^time_projection.1": "condition_embedder.time_proj",
    "^img_emb.proj.0": "condition_embedder.image_embedder.norm1",
    "^img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
    "^img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
    "^img_emb.proj.4": "condition_embedder.image_embedder.norm2",
    "^img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed",
    "^head.head": "proj_out",
    "(head.)?modulation$": "scale_shift_table",
    "self_attn": "attn1",
    "cross_attn": "attn2",
    r"(attn\d).([qkv])$": r"\1.to_\2",
    r"(attn\d).o$": r"\1.to_out.0",
    "norm_k_img$": "norm_added_k",
    "([kv])_img$": r"add_\1_proj",
    "ffn.0$": "ffn.net.0.proj",
    "ffn.2$": "ffn.net.2",
    "norm3$": "norm2",
    "before_proj": "proj_in",
    "after_proj": "proj_out",
}
_TWO_STREAMS = {
    "^double_blocks": "transformer_blocks",
    "^single_blocks": "single_transformer_blocks",
    "^img_in(.proj)?$": r"x_embedder\1",
    "^txt_in": "context_embedder",
    "^time_in.(in_layer|mlp.0)": "time_text_embed.timestep_embedder.linear_1",
    "^time_in.(out_layer|mlp.2)": "time_text_embed.timestep_embedder.linear_2",
    "^guidance_in.(in_layer|mlp.0)": "time_text_embed.guidance_embedder.linear_1",
    "^guidance_in.(out_layer|mlp.2)": "time_text_embed.guidance_embedder.linear_2",
    "^vector_in.in_layer": "time_text_embed.text_embedder.linear_1",
    "^vector_in.out_layer": "time_text_embed.text_embedder.linear_2",
    "^final_layer.linear": "proj_out",
    "^final_layer.adaLN_modulation.1": "norm_out.linear",
    "norm.query_norm(.scale)?": "q_norm",
    "norm.key_norm(.scale)?": "k_norm",
    "txt_attn.([qk])_norm": r"attn.norm_added_\1",
    "(img_attn.)?([qk])_norm": r"attn.norm_\2",
    "img_attn.qkv": f"attn.{QKV}",
    "txt_attn.qkv": f"attn.{ADDED_QKV}",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    "img_mlp": "ff",
    "txt_mlp": "ff_context",
}
FLUX = _TWO_STREAMS | {
    "img_mod.lin(ear)?": "norm1.linear",
    "txt_mod.lin(ear)?": "norm1_context.linear",
    "modulation.lin(ear)?": "norm.linear",
    "(ff|ff_context).(0|fc1)$": r"\1.net.0.proj",
    "(ff|ff_context).(2|fc2)$": r"\1.net.2",
    "linear1": "{attn.to_q,attn.to_k,attn.to_v,proj_mlp}",
    "linear2": "proj_out",
}
FLUX_2 = _TWO_STREAMS | {
    "^time_text_embed": "time_guidance_embed",
    "lin$": "linear",
    "(ff|ff_context).0$": r"\1.linear_in",
    "(ff|ff_context).2$": r"\1.linear_out",
    "linear1": "attn.to_qkv_mlp_proj",
    "linear2": "attn.to_out",
}
HUNYUAN_VIDEO = FLUX | {
    "individual_token_refiner.blocks": "token_refiner.refiner_blocks",
    "self_attn.qkv": f"attn.{QKV}",
    "self_attn.proj": "attn.to_out.0",
    "adaLN_modulation.1": "norm_out.linear",
    "t_embedder.mlp.0": "time_text_embed.timestep_embedder.linear_1",
    "t_embedder.mlp.2": "time_text_embed.timestep_embedder.linear_2",
    "c_embedder": "time_text_embed.text_embedder",
    "input_embedder": "proj_in",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
}
SD3 = {
    "^joint_blocks": "transformer_blocks",
    "^x_embedder": "pos_embed",
    "^t_embedder.mlp": "time_text_embed.timestep_embedder",
    "^y_embedder.mlp": "time_text_embed.text_embedder",
    "embedder.0$": "embedder.linear_1",
    "embedder.2$": "embedder.linear_2",
    "^final_layer.linear": "proj_out",
    "^final_layer.adaLN_modulation.1": "norm_out.linear",
    "x_block.(attn2?).qkv": rf"\1.{QKV}",
    "x_block.(attn2?).proj": r"\1.to_out.0",
    "x_block.(attn2?).ln_([qk])": r"\1.norm_\2",
    "x_block.adaLN_modulation.1": "norm1.linear",
    "x_block.mlp": "ff",
    "context_block.attn.qkv": f"attn.{ADDED_QKV}",
    "context_block.attn.proj": "attn.to_add_out",
    "context_block.attn.ln_([qk])": r"attn.norm_added_\1",
    "context_block.adaLN_modulation.1": "norm1_context.linear",
    "context_block.mlp": "ff_context",
    "fc1": "net.0.proj",
    "fc2": "net.2",
}
LTX = {
    "patchify_proj": "proj_in",
    "^(audio_)?adaln_single": r"\1time_embed",
    "([qk])_norm": r"norm_\1",
}
Z_IMAGE = {
    "^(x_embedder|final_layer)": r"all_\1.2-1",
    "attention.qkv": f"attention.{QKV}",
    "attention.out": "attention.to_out.0",
    "([qk])_norm": r"norm_\1",
}
UNET = {
    "^input_blocks.0.0": "conv_in",
    "^out.0": "conv_norm_out",
    "^out.2": "conv_out",
    "^time_embed.0": "time_embedding.linear_1",
    "^time_embed.2": "time_embedding.linear_2",
    "^label_emb.0.0": "add_embedding.linear_1",
    "^label_emb.0.2": "add_embedding.linear_2",
    "^middle_block.0": "mid_block.resnets.0",
    "^middle_block.1": "mid_block.attentions.0",
    "^middle_block.2": "mid_block.resnets.1",
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "emb_layers.1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}
BY_CLASS = {
    "Wan|SkyReelsV2|ChronoEdit|Helios": WAN,
    "FluxTransformer|Chroma": FLUX,
    "Flux2": FLUX_2,
    "HunyuanVideo": HUNYUAN_VIDEO,
    "SD3": SD3,
    "LTX": LTX,
    "ZImage": Z_IMAGE,
}
WAN_2_1_PICTURE_LAYERS = re.compile(r"[._]([kv]_img|add_[kv]_proj|norm_added_k)$|img_emb[._]|image_embedder[._]")


def renames_for(component: Any) -> Renames:
    class_name = type(component).__name__
    if class_name.startswith("UNet"):
        return EVERY_MODEL | UNET | _unet_blocks(component)
    tables = (table for classes, table in BY_CLASS.items() if re.match(classes, class_name))
    return EVERY_MODEL | next(tables, TEXT_ENCODER)


def is_for_removed_layer(layer_name: str, denoiser: Any) -> bool:
    """Whether this is Wan 2.2's image-to-video model, and the layer one of those that it dropped from 2.1's.

    lightx2v's own low-noise LoRA for that model still has tensors for them, which its makers pass over.
    """
    if type(denoiser).__name__ != "WanTransformer3DModel":
        return False
    config = denoiser.config
    is_wan_2_2 = config.in_channels > config.out_channels and config.image_dim is None
    return is_wan_2_2 and WAN_2_1_PICTURE_LAYERS.search(layer_name) is not None


def _unet_blocks(unet: Any) -> Renames:
    """Stability numbers a UNet's stages straight through, where diffusers groups them by resolution."""
    renames = {}
    stage = 0
    for level, block in enumerate(getattr(unet, "down_blocks", [])):
        for position in range(len(block.resnets)):
            stage += 1
            renames[f"^input_blocks.{stage}.0"] = f"down_blocks.{level}.resnets.{position}"
            renames[f"^input_blocks.{stage}.1"] = f"down_blocks.{level}.attentions.{position}"
        stage += 1
        renames[f"^input_blocks.{stage}.0.op"] = f"down_blocks.{level}.downsamplers.0.conv"
    stage = 0
    for level, block in enumerate(getattr(unet, "up_blocks", [])):
        for position in range(len(block.resnets)):
            renames[f"^output_blocks.{stage}.[12].conv"] = f"up_blocks.{level}.upsamplers.0.conv"
            renames[f"^output_blocks.{stage}.0"] = f"up_blocks.{level}.resnets.{position}"
            renames[f"^output_blocks.{stage}.1"] = f"up_blocks.{level}.attentions.{position}"
            stage += 1
    return renames
