"""Group norms, gated layers and narrow heads go to their operators, and give the stock result."""

import pytest
import torch
from torch.nn import functional

from farm_worker.speed import unet_operators
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.recipe import Recipe
from tests.support import unet_blocks
from tests.support.rewriting import rewritten


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(unet_operators, "suits_group_norm", lambda pictures: True)
    monkeypatch.setattr(unet_operators, "suits_geglu", lambda weight: True)
    monkeypatch.setattr(unet_operators, "suits_narrow_attention", lambda query, key: True)


def checked_code(model, inputs):
    found, code = rewritten(model, Recipe(rewrites=True), *inputs)
    assert relative_l2(found, model(*inputs)[0].detach()) < 1e-5
    return code


@pytest.mark.slow
@pytest.mark.parametrize(("embedding", "silus_left"), [("default", 1), ("scale_shift", 2)])
def test_a_resnets_norms_take_on_its_activations(embedding, silus_left):
    code = checked_code(*unet_blocks.resnet(time_embedding_norm=embedding))
    assert code.count("farm.group_norm") == 2
    assert code.count("functional.silu(") == silus_left


@pytest.mark.parametrize("shape", [(2, 8, 1, 1), (1, 8, 1, 1), (2, 1, 1, 1), (2, 8, 3, 1), (8, 1, 1), ()])
def test_only_what_is_added_to_whole_channels_becomes_a_norms_offset(shape):
    def model(pictures, addend, weight, bias):
        return [functional.group_norm(pictures + addend, 2, weight, bias)]

    torch.compiler.reset()
    code = checked_code(model, [torch.randn(2, 8, 3, 5), torch.randn(shape), torch.randn(8), torch.randn(8)])
    assert ("expand" in code) == (shape[1:] == (8, 1, 1))


def test_a_norms_input_that_is_changed_in_place_is_read_as_changed():
    layer = torch.nn.Conv2d(8, 8, 1)
    norm = torch.nn.GroupNorm(2, 8)

    def model(pictures):
        convolved = layer(pictures)
        convolved.relu_()
        return [functional.silu(norm(convolved))]

    checked_code(model, [torch.randn(2, 8, 3, 5)])


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["geglu", "swiglu"])
def test_only_a_gelu_gate_is_fused_with_its_layer(activation):
    code = checked_code(*unet_blocks.transformer(activation_fn=activation))
    assert ("farm.linear_geglu" in code) == (activation == "geglu")


@pytest.mark.parametrize(
    ("settings", "is_replaced"),
    [
        ({}, True),
        ({"scale": 0.5}, True),
        ({"is_causal": True}, False),
        ({"attn_mask": torch.arange(12)[None, None, None] < 7}, False),
    ],
)
def test_narrow_heads_go_to_their_kernel_only_if_every_query_sees_every_key(settings, is_replaced):
    def model(query, key, value):
        return [functional.scaled_dot_product_attention(query, key, value, **settings)]

    torch.compiler.reset()
    code = checked_code(model, torch.randn(3, 1, 2, 12, 40).unbind())
    assert ("farm.narrow_attention" in code) == is_replaced
