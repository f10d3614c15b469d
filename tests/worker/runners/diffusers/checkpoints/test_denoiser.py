"""A quantized file gives the denoiser that its values describe, in no more memory than the file takes."""

import copy
from functools import partial
from types import SimpleNamespace

import diffusers
import gguf
import pytest
import torch
from diffusers.loaders.single_file_utils import (
    convert_flux2_transformer_checkpoint_to_diffusers,
    convert_wan_transformer_to_diffusers,
)
from safetensors.torch import load_file, save_file

from farm_worker.runners.diffusers.checkpoints.denoiser import read_denoiser
from farm_worker.runners.diffusers.checkpoints.packed_linear import PackedLinear
from farm_worker.runners.diffusers.checkpoints.stored import e4m3_by_bits
from farm_worker.runners.diffusers.lora import Adapters
from farm_worker.runners.runner import InvalidModel
from farm_worker.speed.distance import relative_l2
from tests.support import tiny
from tests.support.checkpoints import write_fp8, write_gguf
from tests.support.engine_harness import lora
from tests.support.lora_layouts import Trainer
from tests.support.tiny import original

Q = gguf.GGMLQuantizationType
FORMATS = {
    "q8_0.gguf": write_gguf,
    "q4_1.gguf": partial(write_gguf, kind=Q.Q4_1),
    "bf16.gguf": partial(write_gguf, kind=Q.BF16),
    "kijai.safetensors": write_fp8,
    "e5m2.safetensors": partial(write_fp8, dtype=torch.float8_e5m2),
    "comfy.safetensors": partial(write_fp8, scale_name="weight_scale", prefix="model.diffusion_model."),
    "by_row.safetensors": partial(write_fp8, scale_name="weight_scale", by_row=True),
}
CPU = torch.device("cpu")


@pytest.fixture
def wan(tmp_path):
    """A model, whose config is in `tmp_path`."""
    torch.manual_seed(0)
    model = diffusers.WanTransformer3DModel(**tiny.WAN | {"attention_head_dim": 32})
    model.save_config(tmp_path)
    return model.eval()


def output(model):
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(1, 16, 1, 4, 4, generator=generator).to(model.dtype)
    text = torch.randn(1, 3, 48, generator=generator).to(model.dtype)
    with torch.no_grad():
        return model(latents, torch.tensor([500]), text).sample.float()


def with_values(model, checkpoint):
    model = copy.deepcopy(model)
    model.load_state_dict(convert_wan_transformer_to_diffusers(dict(checkpoint)))
    return model


def read(model, file, dtype=torch.float32):
    return read_denoiser(type(model), file.parent, file, dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("name", FORMATS)
def test_it_computes_with_the_file_s_values_and_is_no_larger(wan, tmp_path, name, dtype, tolerance):
    values = FORMATS[name](tmp_path / name, original.renamed(wan.state_dict(), original.WAN))
    model = read(wan, tmp_path / name, dtype)
    assert model.dtype == dtype
    assert relative_l2(output(model), output(with_values(wan, values))) < tolerance
    held = [*model.parameters(), *(buffer for key, buffer in model.named_buffers() if "rope" not in key)]
    has_wider_layers = name == "bf16.gguf" and dtype == torch.bfloat16  # which Wan keeps in float32
    assert has_wider_layers or sum(tensor.nbytes for tensor in held) <= (tmp_path / name).stat().st_size


@pytest.mark.parametrize("name", ["q8_0.gguf", "kijai.safetensors", "by_row.safetensors"])
def test_fused_layers_are_cut_apart_with_their_scales(tmp_path, name):
    config = {"num_layers": 1, "num_single_layers": 0, "attention_head_dim": 16, "num_attention_heads": 2}
    flux = diffusers.Flux2Transformer2DModel(**config, joint_attention_dim=32, axes_dims_rope=(4, 4, 4, 4))
    flux.save_config(tmp_path)
    tensors = {key: tensor for key, tensor in flux.state_dict().items() if ".attn.to_" not in key or "out" in key}
    tensors["double_blocks.0.img_attn.qkv.weight"] = torch.randn(96, 32) * torch.arange(1, 97)[:, None]
    tensors["final_layer.adaLN_modulation.1.weight"] = tensors.pop("norm_out.linear.weight")
    tensors = {key: tensor for key, tensor in tensors.items() if "stream_modulation" not in key} | {
        key.replace(".linear.", ".lin."): tensor for key, tensor in tensors.items() if "stream_modulation" in key
    }
    wanted = convert_flux2_transformer_checkpoint_to_diffusers(FORMATS[name](tmp_path / name, tensors))
    model = read(flux, tmp_path / name)
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, PackedLinear)}
    assert layers.keys() >= {"transformer_blocks.0.attn.to_v", "norm_out.linear"}
    for path, layer in layers.items():
        assert relative_l2(layer.unpacked(torch.float32, CPU), wanted[f"{path}.weight"]) < 1e-3, path


@pytest.mark.parametrize("name", ["q4_1.gguf", "kijai.safetensors"])
def test_loras_of_every_kind_go_on_top_and_come_off(wan, tmp_path, name):
    values = FORMATS[name](tmp_path / name, original.renamed(wan.state_dict(), original.WAN))
    bound = Trainer(values, scale=0.5)
    bound.lora("blocks.0.self_attn.q", alpha=1)
    bound.lokr("blocks.0.ffn.0")
    bound.diff("blocks.0.modulation")
    own = Trainer(bound.merged, scale=0.8, seed=1)
    own.lora("blocks.0.self_attn.q")
    own.lora("blocks.1.ffn.2", dora_axis=0)
    for tensor_name in ("head.head.weight", "blocks.0.self_attn.q.bias", "patch_embedding.weight"):
        own.diff(tensor_name)
    save_file(bound.tensors, tmp_path / "bound.safetensors")
    save_file(own.tensors, tmp_path / "own.safetensors")

    model = read(wan, tmp_path / name)
    adapters = Adapters(SimpleNamespace(components={"transformer": model}), CPU)
    adapters.bind([lora(tmp_path / "bound.safetensors", 0.5)])
    before = output(model)
    assert relative_l2(before, output(with_values(wan, bound.merged))) < 2e-3
    adapters.apply([lora(tmp_path / "own.safetensors", 0.8)], lambda weight: None, merge=True)
    assert relative_l2(output(model), output(with_values(wan, own.merged))) < 2e-3
    adapters.remove()
    assert torch.equal(output(model), before)


def test_fp8_widens_by_its_bits_as_torch_widens_it():
    codes = torch.arange(-128, 128, dtype=torch.int8)
    wanted = codes.view(torch.float8_e4m3fn).half()
    assert torch.equal(e4m3_by_bits(codes)[~wanted.isnan()], wanted[~wanted.isnan()])


Q_WEIGHT = "blocks.0.self_attn.q.weight"
Q_SCALE = "blocks.0.self_attn.q.scale_weight"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"blocks.1.ffn.2.bias": None}, "lacks 1 of the 69 tensors, such as blocks.1.ffn.net.2.bias"),
        ({"head.head.bias": torch.ones(3)}, r"proj_out.bias is \[3\], not \[64\]"),
        ({Q_WEIGHT: torch.ones(64, 64, dtype=torch.int8)}, "INT8 or FP4"),
        ({Q_WEIGHT: torch.ones(64, 64, dtype=torch.int8), Q_SCALE: None}, "quantized to integers"),
        ({Q_SCALE: torch.ones(64, 2)}, "scales for blocks"),
    ],
)
def test_a_file_that_would_render_wrongly_is_refused_with_the_cause(wan, tmp_path, changes, cause):
    write_fp8(tmp_path / "good.safetensors", original.renamed(wan.state_dict(), original.WAN))
    tensors = load_file(tmp_path / "good.safetensors") | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, tmp_path / "bad.safetensors")
    with pytest.raises(InvalidModel, match=cause):
        read(wan, tmp_path / "bad.safetensors")


def test_a_gguf_type_that_cannot_be_unpacked_is_named(wan, tmp_path):
    write_gguf(tmp_path / "a.gguf", {Q_WEIGHT: torch.ones(2, 256)}, Q.TQ1_0)
    with pytest.raises(InvalidModel, match="TQ1_0"):
        read(wan, tmp_path / "a.gguf")
