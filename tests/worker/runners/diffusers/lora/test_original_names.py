"""Each table of names puts every row where diffusers' converter of whole checkpoints puts it."""

import re

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from farm_worker.runners.diffusers.lora.targets import Targets

FLUX_SHARED = """img_in txt_in (time|guidance)_in.(in|out)_layer final_layer.(linear|adaLN_modulation.1)
    double_blocks.0.(img|txt)_(attn.qkv|attn.proj|mlp.0|mlp.2|attn.norm.query_norm.scale|attn.norm.key_norm.scale)
    single_blocks.0.(linear1|linear2|norm.query_norm.scale|norm.key_norm.scale)"""
LTX_BLOCK = "transformer_blocks.0.(attn1|attn2).(to_q|to_k|to_v|to_out.0|q_norm|k_norm)"
ONE_OF_EACH = {"num_layers": 1, "num_single_layers": 1}
MODELS = {
    "FluxTransformer2DModel": (
        ONE_OF_EACH | {"guidance_embeds": True},
        f"{FLUX_SHARED} vector_in.(in|out)_layer double_blocks.0.(img|txt)_mod.lin single_blocks.0.modulation.lin",
    ),
    "Flux2Transformer2DModel": (
        ONE_OF_EACH,
        f"{FLUX_SHARED} double_stream_modulation_(img|txt).lin single_stream_modulation.lin",
    ),
    "HunyuanVideoTransformer3DModel": (
        ONE_OF_EACH | {"num_refiner_layers": 1},
        """img_in.proj (time|guidance)_in.mlp.(0|2) vector_in.(in|out)_layer final_layer.(linear|adaLN_modulation.1)
        txt_in.(input_embedder|t_embedder.mlp.0|t_embedder.mlp.2|c_embedder.linear_1|c_embedder.linear_2)
        txt_in.individual_token_refiner.blocks.0.(norm1|norm2|self_attn_qkv|self_attn_proj|adaLN_modulation.1)
        txt_in.individual_token_refiner.blocks.0.mlp.(fc1|fc2)
        double_blocks.0.(img|txt)_(mod.linear|attn_qkv|attn_proj|attn_q_norm|attn_k_norm|mlp.fc1|mlp.fc2)
        single_blocks.0.(linear1|linear2|q_norm|k_norm|modulation.linear)""",
    ),
    "SD3Transformer2DModel": (
        {"num_layers": 2, "qk_norm": "rms_norm", "dual_attention_layers": (0,)},
        """x_embedder.proj (t|y)_embedder.mlp.(0|2) context_embedder final_layer.(linear|adaLN_modulation.1)
        joint_blocks.(0|1).(x|context)_block.(attn.qkv|attn.ln_q|attn.ln_k|adaLN_modulation.1)
        joint_blocks.(0.x|1.x|0.context)_block.(attn.proj|mlp.fc1|mlp.fc2)
        joint_blocks.0.x_block.attn2.(qkv|proj|ln_q|ln_k)""",
    ),
    "LTXVideoTransformer3DModel": (
        {"num_layers": 1},
        f"{LTX_BLOCK} patchify_proj adaln_single.(linear|emb.timestep_embedder.linear_1)",
    ),
    "ZImageTransformer2DModel": (
        {"n_layers": 1, "n_refiner_layers": 1},
        "x_embedder final_layer.(linear|adaLN_modulation.1) (layers|noise_refiner).0.attention.(qkv|out|q_norm|k_norm)",
    ),
}


def expand(pattern):
    found = re.search(r"\((.*?)\)", pattern)
    if not found:
        return [pattern]
    return [name for choice in found[1].split("|") for name in expand(pattern.replace(found[0], choice, 1))]


@pytest.mark.parametrize("class_name", MODELS)
def test_rows_go_where_a_checkpoint_s_would(class_name):
    config, patterns = MODELS[class_name]
    with torch.device("meta"):
        model = getattr(diffusers, class_name)(**config)
    targets = Targets({"transformer": model})

    checkpoint = {"pos_embed": torch.zeros(1)}
    wanted = {}
    for number, layer in enumerate(name for pattern in patterns.split() for name in expand(pattern)):
        shares = targets.find(layer, "transformer")
        assert shares, layer
        row_numbers = number * 10**6 + torch.arange(sum(len(share.rows) for share in shares))
        checkpoint[layer if layer.endswith(".scale") else f"{layer}.weight"] = row_numbers
        if shares[0].target.bias().parameter is not None:
            checkpoint[f"{layer}.bias"] = row_numbers
        wanted |= {f"{share.target.path}.weight": row_numbers[share.rows] for share in shares}

    converted = SINGLE_FILE_LOADABLE_CLASSES[class_name]["checkpoint_mapping_fn"](checkpoint=checkpoint)
    torch.testing.assert_close({name: converted.get(name) for name in wanted}, wanted)
