"""Every tensor of a LoRA is applied, as a merge by hand would apply it, or the file is refused."""

import copy
import random
from types import SimpleNamespace

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint, convert_wan_transformer_to_diffusers
from peft import LoraConfig
from safetensors.torch import save_file

from farm.spec.errors import InvalidRequest
from farm_worker.runners.diffusers.lora import Adapters
from tests.support import tiny
from tests.support.engine_harness import lora
from tests.support.lora_layouts import Trainer, comfy, diffsynth, kohya, peft
from tests.support.tiny import original

CPU = torch.device("cpu")
SCALE = 0.7


def wan(**config):
    torch.manual_seed(0)
    return diffusers.WanTransformer3DModel(**tiny.WAN | config)


def wan_output(model):
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(1, model.config.in_channels, 1, 4, 4, generator=generator)
    with torch.no_grad():
        return model(latents, torch.tensor([500]), torch.randn(1, 3, 48, generator=generator)).sample


def adapters_for(kind=diffusers.WanPipeline, **components):
    return Adapters(SimpleNamespace(components=components, lora_state_dict=kind.lora_state_dict), CPU)


def saved(tmp_path, tensors, layout=str, scale=SCALE):
    path = tmp_path / "style.safetensors"
    save_file({layout(name): tensor for name, tensor in tensors.items()}, path)
    return lora(path, scale)


def apply(adapters, *files, merge=True):
    adapters.apply(files, lambda weight: None, merge=merge, fair_rounding=False)


def wan_trainer(model, **settings):
    return Trainer(original.renamed(model.state_dict(), original.WAN), SCALE, **settings)


def assert_acts_as_merged_by_hand(model, trainer, file):
    """In both forms. Afterwards the model is as it was."""
    wanted = copy.deepcopy(model)
    wanted.load_state_dict(convert_wan_transformer_to_diffusers(dict(trainer.merged)))
    before = copy.deepcopy(model.state_dict())
    assert not torch.allclose(wan_output(model), wan_output(wanted), atol=1e-3)
    adapters = adapters_for(transformer=model)

    apply(adapters, file)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())
    adapters.remove()
    apply(adapters, file, merge=False)
    torch.testing.assert_close(wan_output(model), wan_output(wanted), atol=1e-4, rtol=1e-4)
    adapters.remove()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_lightx2v_changes_norms_biases_modulation_and_the_patch_embedding(tmp_path):
    model = wan(image_dim=8, added_kv_proj_dim=24)
    trainer = wan_trainer(model)
    low_rank = [layer for layer in trainer.layers(2) if layer != "head.head"]
    for layer in low_rank:
        trainer.lora(layer)
    for name in trainer.base.keys() - {f"{layer}.weight" for layer in low_rank}:
        trainer.diff(name)
    assert {"blocks.0.diff_m", "patch_embedding.diff", "blocks.1.norm3.diff_b"} <= trainer.tensors.keys()
    apply(adapters_for(transformer=model), saved(tmp_path, trainer.tensors, comfy))
    wanted = convert_wan_transformer_to_diffusers(trainer.merged)
    torch.testing.assert_close(model.state_dict(), wanted, check_dtype=False, atol=1e-5, rtol=1e-5)


KINDS = {
    "lora": lambda trainer, layer: trainer.lora(layer),
    "alpha": lambda trainer, layer: trainer.lora(layer, alpha=1.5, rank=2),
    "bias": lambda trainer, layer: trainer.diff(f"{layer}.bias"),
    "whole": lambda trainer, layer: trainer.diff(f"{layer}.weight"),
    "dora": lambda trainer, layer: trainer.lora(layer, alpha=2, dora_axis=0),
    "dora_by_input": lambda trainer, layer: trainer.lora(layer, dora_axis=1),
    "lokr": lambda trainer, layer: trainer.lokr(layer, alpha=8),
    "lokr_low_rank": lambda trainer, layer: trainer.lokr(layer, alpha=1, rank=2),
    "lokr_dora": lambda trainer, layer: trainer.lokr(layer, dora_axis=0),
    "loha": lambda trainer, layer: trainer.loha(layer, alpha=4),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
@pytest.mark.parametrize("layout", [comfy, diffsynth, kohya, peft])
def test_any_mix_of_kinds_in_any_layout_equals_a_merge_by_hand(tmp_path, layout, dtype):
    model = wan()
    trainer = wan_trainer(model, dtype=dtype)
    layers = trainer.layers(2, 5)
    random.Random(f"{layout.__name__} {dtype}").shuffle(layers)
    for layer, train in zip(layers, 2 * list(KINDS.values()), strict=False):
        train(trainer, layer)
    assert_acts_as_merged_by_hand(model, trainer, saved(tmp_path, trainer.tensors, layout))


@pytest.mark.parametrize("merge", [False, True])
def test_a_unet_takes_stability_s_names_and_convolutions(tmp_path, merge):
    unet = tiny.stable_diffusion().unet
    trainer = Trainer(original.renamed(unet.state_dict(), original.UNET), SCALE)
    kinds = [trainer.lora, trainer.loha, trainer.tucker, trainer.lokr, lambda layer: trainer.lora(layer, dora_axis=0)]
    for number, layer in enumerate(trainer.layers(4)):
        kinds[number % len(kinds)](layer)
    for layer in trainer.layers(2):
        trainer.lora(layer, alpha=1)
    for layer in trainer.layers(1):
        trainer.diff(f"{layer}.weight")
    wanted = copy.deepcopy(unet)
    checkpoint = {f"model.diffusion_model.{name}": tensor for name, tensor in trainer.merged.items()}
    wanted.load_state_dict(convert_ldm_unet_checkpoint(checkpoint, unet.config))

    apply(adapters_for(unet=unet), saved(tmp_path, trainer.tensors, kohya), merge=merge)
    inputs = (torch.randn(1, 4, 8, 8), 500, torch.randn(1, 3, unet.config.cross_attention_dim))
    torch.testing.assert_close(unet(*inputs).sample, wanted(*inputs).sample, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fused_layer_s_rows_are_dealt_out(tmp_path, kind):
    pipeline = tiny.flux()
    block = pipeline.transformer.single_transformer_blocks[0]
    parts = [block.attn.to_q, block.attn.to_k, block.attn.to_v, block.proj_mlp]

    def fused():
        names = ("weight", "bias")
        return {f"single_blocks.0.linear1.{name}": torch.cat([getattr(part, name) for part in parts]) for name in names}

    trainer = Trainer(fused(), SCALE)
    KINDS[kind](trainer, "single_blocks.0.linear1")
    apply(Adapters(pipeline, CPU), saved(tmp_path, trainer.tensors, kohya))
    torch.testing.assert_close(fused(), trainer.merged, check_dtype=False, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("prefix", "name"), [("lora_te1_text_model", "text_encoder"), ("lora_te3", "text_encoder_2")])
def test_kohya_s_text_encoders_are_found(tmp_path, prefix, name):
    pipeline = tiny.flux()
    encoder = pipeline.components[name].eval()
    trainer = Trainer(encoder.state_dict(), SCALE)
    for layer in trainer.layers(2):
        if "layers." in layer or "block." in layer:
            trainer.lora(layer, alpha=1)
    wanted = copy.deepcopy(encoder)
    wanted.load_state_dict(trainer.merged)
    apply(Adapters(pipeline, CPU), saved(tmp_path, trainer.tensors, lambda name: kohya(name, prefix)))
    tokens = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(encoder(tokens)[0], wanted(tokens)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"use_rslora": True}, {"lora_bias": True}])
def test_what_peft_trained_acts_as_in_peft(tmp_path, settings):
    trained = wan()
    config = LoraConfig(r=4, lora_alpha=6, alpha_pattern={"to_k": 1}, target_modules=["to_q", "to_k"], **settings)
    trained.add_adapter(config)
    for name, weight in trained.named_parameters():
        if "lora_" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    trained.save_lora_adapter(tmp_path, weight_name="own.safetensors")
    trained.set_adapters("default", SCALE)
    model = wan()
    apply(adapters_for(transformer=model), lora(tmp_path / "own.safetensors", SCALE), merge=False)
    torch.testing.assert_close(wan_output(model), wan_output(trained), atol=1e-4, rtol=1e-4)


def test_a_layout_that_only_diffusers_knows_is_placed_by_its_converter(tmp_path):
    pipeline = tiny.flux()
    attention = pipeline.transformer.transformer_blocks[0].attn
    parts = [attention.add_q_proj, attention.add_k_proj, attention.add_v_proj]
    layer = "double_blocks.0.processor.qkv_lora2"  # XLabs's
    trainer = Trainer({f"{layer}.weight": torch.cat([part.weight.data for part in parts])}, SCALE)
    trainer.lora(layer)
    file = saved(tmp_path, trainer.tensors, lambda name: name.replace("lora_down", "down").replace("lora_up", "up"))
    apply(Adapters(pipeline, CPU), file)
    torch.testing.assert_close(torch.cat([part.weight for part in parts]), trainer.merged[f"{layer}.weight"].float())


def test_blocks_are_alike_to_a_compiler_whatever_each_layer_s_rank(tmp_path):
    model = wan()
    trainer = wan_trainer(model)
    trainer.lora("blocks.0.self_attn.q", rank=2)
    trainer.lora("blocks.1.self_attn.q", rank=35, alpha=1)
    wanted = wan()
    wanted.load_state_dict(convert_wan_transformer_to_diffusers(trainer.merged))
    files = [saved(tmp_path, trainer.tensors)]
    adapters_for(transformer=model).apply(files, lambda weight: None, merge=False, fair_rounding=True)
    first, second = ([buffer.shape for buffer in block.buffers()] for block in model.blocks)
    assert first == second
    torch.testing.assert_close(wan_output(model), wan_output(wanted), atol=1e-4, rtol=1e-4)


def refusal(model, file):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InvalidRequest) as caught:
        apply(adapters_for(transformer=model), file)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert len(caught.value.message) <= 600
    return caught.value.message


def test_one_for_another_model_is_refused_with_the_count_though_two_tensors_match(tmp_path):
    layers = {f"transformer_blocks.{number}.attn1.to_q.weight": torch.ones(24, 24) for number in range(16)}
    trainer = Trainer(layers | {"proj_out.weight": wan().proj_out.weight.data})
    for layer in trainer.layers(2):
        trainer.lora(layer)
    message = refusal(wan(), saved(tmp_path, trainer.tensors, lambda name: f"transformer.{name}"))
    assert "32 of its 34 tensors" in message
    assert "transformer.transformer_blocks.0.attn1.to_q.lora_down.weight" in message


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("blocks.2.self_attn.q.diff_b", torch.ones(24), "no such layer"),
        ("blocks.0.cross_attn.k_img.diff_b", torch.ones(24), "no such layer"),
        ("blocks.0.self_attn.k.lora_down.weight", torch.ones(3, 24), "rest is missing"),
        ("blocks.0.self_attn.k.alpha", torch.tensor(1.0), "rest is missing"),
        ("blocks.0.self_attn.k.dora_scale", torch.ones(24, 1), "rest is missing"),
        ("blocks.0.self_attn.k.oft_blocks", torch.ones(2, 12, 12), "no kind"),
        ("blocks.0.self_attn.q.lora_up.second.weight", torch.ones(24, 3), "no kind"),
        ("blocks.0.self_attn.q.lora_up.weight", torch.ones(24, 5), "don't go together"),
        ("blocks.0.self_attn.q.alpha", torch.ones(2), "don't go together"),
        ("blocks.0.self_attn.q.dora_scale", torch.ones(5, 1), "magnitudes"),
        ("blocks.0.self_attn.norm_q.diff_b", torch.ones(24), "no bias"),
        ("blocks.0.ffn.0.diff", torch.ones(24, 32), "[24, 32], where the model's is [32, 24]"),
        ("blocks.0.ffn.0.diff_b", torch.ones(1), "where the model's is [32]"),
        ("blocks.0.ffn.0.diff_b", torch.full([32], torch.nan), "not finite"),
    ],
)
def test_one_tensor_that_does_not_fit_refuses_the_file_by_name(tmp_path, name, tensor, cause):
    model = wan()
    trainer = wan_trainer(model)
    trainer.lora("blocks.0.self_attn.q")
    trainer.lora("blocks.1.self_attn.q")
    message = refusal(model, saved(tmp_path, trainer.tensors | {name: tensor}, comfy))
    assert cause in message
    assert name.removesuffix(".second.weight") in message


def test_wan_2_2_passes_over_the_picture_layers_that_it_dropped(tmp_path):
    model = wan(in_channels=36)
    trainer = wan_trainer(model)
    trainer.lora("blocks.0.cross_attn.k")
    dropped = {"blocks.0.cross_attn.norm_k_img.diff": torch.ones(24), "img_emb.proj.1.diff_b": torch.ones(8)}
    assert_acts_as_merged_by_hand(model, trainer, saved(tmp_path, trainer.tensors | dropped, comfy))
