"""A rewritten graph gives the stock result, or nearly."""

import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
from torch.nn import functional

from farm_worker.speed import attention, flash_attention, regions
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.recipe import Recipe
from tests.support import tiny
from tests.support.rewriting import rewritten

FP8 = Recipe(rewrites=True, fp8_linear=True)


@pytest.mark.slow
def test_a_rewritten_transformer_is_as_near_to_single_precision_as_the_stock_one():
    torch.manual_seed(0)
    model = WanTransformer3DModel(num_attention_heads=1, attention_head_dim=64, ffn_dim=64, num_layers=1, text_dim=8)
    video = torch.randn(1, 16, 8, 32, 32)
    timestep = torch.tensor([500])
    text = torch.randn(1, 4, 8)
    halved = (video.bfloat16(), timestep, text.bfloat16())
    with torch.no_grad():
        truth = model(video, timestep, text)[0]
        stock = model.bfloat16()(*halved)[0]
    found, code = rewritten(
        model,
        Recipe(rewrites=True, attention_kernel="FlashAttention-3"),
        *halved,
        return_dict=False,
    )
    assert all(sign in code for sign in ("farm.flash", "<< 16", ".exp2()", ".rsqrt()"))
    assert relative_l2(found, truth) < 1.1 * relative_l2(stock, truth) < 0.02


@pytest.mark.parametrize(
    ("queries", "keys", "kernel"), [(64, 31, "none"), (64, 32, "bfloat16"), (63, 64, "bfloat16"), (64, 64, "fp8")]
)
def test_the_numbers_of_queries_and_keys_choose_the_attention_kernel(queries, keys, kernel, monkeypatch):
    monkeypatch.setattr(flash_attention, "FROM_KEYS", 32)
    monkeypatch.setattr(flash_attention, "FP8_FROM_TOKENS", 64)
    torch.manual_seed(0)
    query = torch.randn(1, 2, queries, 64).bfloat16()
    key, value = torch.randn(2, 1, 2, keys, 64).bfloat16()

    def attend(query, key, value):
        return [functional.scaled_dot_product_attention(query, key, value)]

    recipe = Recipe(attention_kernel="FlashAttention-3", fp8_attention=True)
    found, code = rewritten(attend, recipe, query, key, value)
    assert ("farm.flash" in code) == (kernel != "none")
    assert ("farm.rotate_to_fp8" in code) == (kernel == "fp8")
    assert relative_l2(found, attend(query, key, value)[0]) < (0.1 if kernel == "fp8" else 0.01)


def test_a_kernel_that_is_listed_is_checked_and_used(monkeypatch):
    def plain(query, key, value, scale):
        scores = torch.einsum("bqhc,bkhc->bhqk", query, key) * (scale or query.shape[-1] ** -0.5)
        return torch.einsum("bhqk,bkhc->bqhc", scores.softmax(-1), value)

    for name, attend in {"plain": plain, "wrong": lambda query, key, value, scale: value}.items():
        kernel = attention.AttentionKernel(lambda device: True, lambda query, key: True, attend, remedy="")
        monkeypatch.setitem(attention.KERNELS, name, kernel)
    assert attention.find_kernel_fault("plain", torch.device("cpu")) is None
    assert "off" in attention.find_kernel_fault("wrong", torch.device("cpu"))

    def model(query, key, value):
        return [functional.scaled_dot_product_attention(query, key, value, scale=0.3)]

    heads = torch.randn(3, 1, 2, 5, 8).unbind()
    found, code = rewritten(model, Recipe(attention_kernel="plain"), *heads)
    assert "einsum" in code
    assert relative_l2(found, model(*heads)[0]) < 1e-5


@pytest.mark.slow
def test_a_rewritten_unet_gives_the_stock_result():
    unet = tiny.stable_diffusion().unet
    arguments = (torch.randn(2, 4, 8, 12) + 3, torch.ones(2), torch.randn(2, 3, 16))
    found, code = rewritten(unet, Recipe(rewrites=True), *arguments, return_dict=False)
    assert "repeat_interleave" in code
    assert relative_l2(found, unet(*arguments)[0].detach()) < 1e-5


@pytest.mark.slow
def test_a_block_that_joins_two_branches_is_near_the_stock_one_in_fp8_and_without():
    torch.manual_seed(0)
    block = FluxSingleTransformerBlock(1024, 8, 128, mlp_ratio=1).bfloat16()
    arguments = [torch.randn(shape).bfloat16() for shape in [(1, 8, 1024), (1, 4, 1024), (1, 1024)]]
    wanted = block(*arguments)[0].detach()

    found, code = rewritten(block, Recipe(rewrites=True), *arguments)
    assert "slice(1024, 2048" in code
    assert relative_l2(found, wanted) < 0.003

    found, code = rewritten(block, FP8, *arguments)
    assert [code.count(sign) for sign in ("farm.linear_fp8", "float8_e4m3fn", "farm.longest_row")] == [5, 2, 1]
    assert 0 < relative_l2(found, wanted) < 0.01


@pytest.mark.slow
def test_fp8_takes_a_layers_bound_only_if_nothing_changed_its_output_in_place():
    model = WanTransformer3DModel(num_attention_heads=8, ffn_dim=1024, num_layers=1, text_dim=8).bfloat16()
    arguments = (
        torch.randn(1, 16, 1, 4, 4).bfloat16(),
        torch.ones(1),
        torch.randn(1, 4, 8).bfloat16(),
    )
    _, code = rewritten(model, FP8, *arguments, return_dict=False)
    assert "farm.longest_row" in code

    layer = model.blocks[0].attn1.to_q
    tokens = torch.randn(1, 4, 1024).bfloat16()

    def magnified(tokens):
        hidden = layer(tokens)
        hidden.mul_(1000)
        return layer(functional.gelu(hidden))

    found, _ = rewritten(magnified, FP8, tokens)
    assert relative_l2(found, magnified(tokens)[0].detach()) < 0.1


@pytest.mark.parametrize("changes_in_place", [False, True])
def test_joined_runs_of_tokens_are_rounded_one_by_one_to_the_same_result(changes_in_place):
    torch.manual_seed(0)
    layer = torch.nn.Linear(1024, 1024).bfloat16()
    prompt = torch.randn(2, 3, 1024).bfloat16() * 100
    video = torch.randn(2, 5, 1024).bfloat16()

    def whole(tokens):
        return [layer(functional.gelu(layer(tokens)))]

    def joined(prompt, video):
        tokens = torch.cat([prompt, video], dim=1)
        if changes_in_place:
            video.zero_()
        return whole(tokens)

    wanted, _ = rewritten(whole, FP8, torch.cat([prompt, video], dim=1))
    found, code = rewritten(joined, FP8, prompt, video)
    assert code.count("float8_e4m3fn") == (2 if changes_in_place else 3)
    assert torch.equal(found, wanted)


@pytest.mark.parametrize("shape", [(1, 6, 1, 3, 4), (2, 6, 4, 3, 5), (3, 6, 4, 5)])
def test_a_norm_over_channels_is_the_same_on_a_list_of_positions(shape):
    norm = WanRMS_norm(6, images=len(shape) == 4)
    torch.nn.init.normal_(norm.gamma)
    pictures = torch.randn(shape)
    assert torch.allclose(regions._by_position(norm, pictures), norm(pictures), atol=1e-6)


def test_a_recipe_without_rewrites_keeps_the_models_formulas():
    def model(tokens):
        return [functional.gelu(functional.layer_norm(tokens, (8,)), approximate="tanh")]

    tokens = torch.randn(3, 8)
    found, code = rewritten(model, Recipe(), tokens)
    assert "layer_norm(" in code
    assert torch.equal(found, model(tokens)[0])


def test_a_layer_norm_of_transposed_tokens_has_the_stock_layout():
    def model(tokens):
        return [functional.layer_norm(tokens, (8,))]

    tokens = torch.randn(2, 8, 5).transpose(1, 2)
    found, _ = rewritten(model, Recipe(rewrites=True), tokens)
    assert found.stride() == model(tokens)[0].stride()
