"""Code that nearly has the form that a rule knows still gives the stock result."""

import pytest
import torch
from torch.nn import functional

from farm_worker.speed import flash_attention, unet_operators
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.recipe import Recipe
from tests.support.rewriting import rewritten

FORMULAS = Recipe(rewrites=True)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(flash_attention, "FROM_KEYS", 1)
    monkeypatch.setattr(flash_attention, "FP8_FROM_TOKENS", 1)
    monkeypatch.setattr(unet_operators, "suits_geglu", lambda weight: True)
    torch.manual_seed(0)
    torch.compiler.reset()


def checked_code(model, *tensors, recipe=FORMULAS, tolerance=1e-5):
    torch.manual_seed(0)
    wanted = model(*tensors)
    torch.manual_seed(0)
    found, code = rewritten(lambda *given: [model(*given)], recipe, *tensors)
    assert found.shape == wanted.shape
    assert relative_l2(found, wanted) < tolerance
    return code


def test_a_layer_norm_may_take_its_shape_from_its_input():
    tokens = torch.randn(2, 3, 8)
    torch._dynamo.maybe_mark_dynamic(tokens, 2)
    assert ".rsqrt()" in checked_code(lambda tokens: functional.layer_norm(tokens, tokens.shape[-1:]), tokens)


def test_double_precision_is_kept():
    checked_code(lambda tokens: functional.layer_norm(tokens, (8,)), torch.randn(3, 8).double() + 1e8)


def test_a_result_may_be_viewed_as_only_the_stock_layout_allows():
    def model(tokens):
        return functional.layer_norm(tokens.transpose(0, 1), (8,)).view(-1, 8)

    assert ".rsqrt()" in checked_code(model, torch.randn(2, 3, 8))


def test_a_result_may_be_written_to_through_a_reshape():
    def model(tokens):
        normal = functional.layer_norm(tokens.transpose(0, 1), (8,))
        normal.reshape(-1, 8)[0] = 0
        return normal

    checked_code(model, torch.randn(2, 3, 8))


@pytest.mark.parametrize("as_strided", [torch.as_strided, lambda tensor, *layout: tensor.as_strided(*layout)])
def test_a_result_may_be_read_by_the_strides_of_the_stock_layout(as_strided):
    def model(tokens):
        return as_strided(functional.layer_norm(tokens.transpose(0, 1), (8,)) * 2, (6, 4), (8, 1))

    checked_code(model, torch.randn(2, 3, 8))


def test_attention_may_have_a_scale_of_zero():
    def model(query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, scale=0.0)

    recipe = Recipe(attention_kernel="FlashAttention-3", fp8_attention=True)
    checked_code(model, *torch.randn(3, 1, 2, 12, 64).bfloat16(), recipe=recipe)


def test_dropout_that_is_on_makes_values_larger_than_their_bound_for_fp8():
    def model(tokens, weight):
        return functional.linear(functional.dropout(tokens, 0.5), weight)

    tensors = torch.randn(1, 4, 1024).bfloat16(), torch.randn(1024, 1024).bfloat16()
    checked_code(model, *tensors, recipe=Recipe(fp8_linear=True), tolerance=0.06)


def on_joined(first, second, weight):
    return functional.linear(torch.cat([first, second], -1), weight)


def test_a_layer_on_joined_parts_may_have_a_vector_as_its_weight():
    checked_code(on_joined, torch.randn(3, 8), torch.randn(3, 8), torch.randn(16))


def test_parts_whose_products_overflow_in_float16_may_cancel():
    part = torch.full((3, 8), 100.0).half()
    checked_code(on_joined, part, 1 - part, torch.full((4, 16), 100.0).half())


@pytest.mark.parametrize(
    "bias", [torch.ones(1), torch.arange(12.0)[::2]], ids=["one number for all outputs", "strided"]
)
def test_a_gated_layer_goes_to_the_kernel_only_with_a_bias_that_it_can_read(bias):
    def model(tokens, weight, bias):
        values, gates = functional.linear(tokens, weight, bias).chunk(2, dim=-1)
        return values * functional.gelu(gates)

    assert "linear_geglu" not in checked_code(model, torch.randn(2, 3, 8), torch.randn(6, 8), bias)


def test_a_keyword_can_make_a_rotary_embedding_another():
    def model(heads, turns):
        pairs = torch.view_as_complex(heads.float().reshape(*heads.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns).flatten(3, end_dim=3).type_as(heads)

    checked_code(model, torch.randn(2, 5, 3, 8).bfloat16(), torch.randn(5, 1, 4, dtype=torch.complex64))


def test_a_rotary_table_may_have_more_axes_than_the_heads():
    def model(heads, cos, sin):
        even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
        out = torch.empty_like(heads)
        out[..., 0::2] = even * cos - odd * sin
        out[..., 1::2] = even * sin + odd * cos
        return out.type_as(heads)

    checked_code(model, torch.randn(3, 8).bfloat16(), torch.randn(1, 3, 4), torch.randn(1, 3, 4))
