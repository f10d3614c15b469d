"""No rewrite reads a tensor that the model changed in place after using it."""

import pytest
import torch
from torch.nn import functional

from farm_worker.speed import rewrites
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules.nodes import traced
from tests.support.rewriting import rewritten

FORMULAS = Recipe(rewrites=True)
CHANGES = {
    "a method": lambda tensor: tensor.mul_(3),
    "a view": lambda tensor: tensor[..., :4].zero_(),
    "its data": lambda tensor: tensor.data.add_(1),
    "an out argument": lambda tensor: torch.neg(tensor, out=tensor),
    "an activation": lambda tensor: functional.relu(tensor, inplace=True),
}


@pytest.fixture(autouse=True)
def seeded_and_uncompiled():
    torch.manual_seed(0)
    torch.compiler.reset()


def error_of(model, recipe, *tensors):
    wanted = model(*(tensor.clone() for tensor in tensors))[0]
    found, _ = rewritten(model, recipe, *tensors)
    return relative_l2(found, wanted)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_part_may_change_after_it_was_concatenated(change):
    def model(tokens, weight):
        part = tokens * 2
        joined = torch.cat([part, tokens], -1)
        change(part)
        return functional.linear(joined, weight), part

    assert error_of(model, FORMULAS, torch.randn(1, 3, 8), torch.randn(4, 16)) < 1e-6


def test_an_fp8_layer_is_right_when_the_input_of_the_layer_before_has_changed():
    def model(tokens, weight):
        hidden = functional.linear(tokens, weight)
        tokens.zero_()
        return [functional.linear(hidden, weight)]

    tensors = torch.randn(1, 2, 1024).bfloat16(), torch.randn(1024, 1024).bfloat16()
    assert error_of(model, Recipe(fp8_linear=True), *tensors) < 0.1


@pytest.mark.parametrize("changed", ["heads", "cos", "product", "out"])
def test_any_tensor_of_a_rotary_embedding_may_change(changed):
    def model(heads, cos, sin):
        even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
        out = torch.empty_like(heads)
        product = even * cos
        if changed == "product":
            product.mul_(3)
        out[..., 0::2] = product - odd * sin
        out[..., 1::2] = even * sin + odd * cos
        {"heads": heads, "cos": cos, "product": product, "out": out}[changed].mul_(3)
        return [out.type_as(heads)]

    assert error_of(model, FORMULAS, torch.randn(1, 3, 8).bfloat16(), torch.randn(3, 4), torch.randn(3, 4)) < 0.01


def test_a_new_rule_is_guarded_too(monkeypatch):
    """This one joins an activation to the layer before it, as the GELU rule does on a GPU."""

    def joined(node, recipe):
        inputs, weight = map(traced, node.args[0].args)
        return torch.sigmoid(torch.matmul(inputs, weight.t()))

    def model(tokens, weight):
        hidden = functional.linear(tokens, weight)
        tokens.mul_(3)
        return [torch.sigmoid(hidden)]

    monkeypatch.setitem(rewrites.RULES, torch.sigmoid, joined)
    assert error_of(model, FORMULAS, torch.randn(3, 8), torch.randn(4, 8)) < 1e-6


def test_a_nodes_own_argument_may_change_before_it_and_after():
    def model(tokens):
        tokens.mul_(3)
        normal = functional.layer_norm(tokens, (8,))
        tokens.zero_()
        return [normal * 2]

    tokens = torch.randn(3, 8)
    found, code = rewritten(model, FORMULAS, tokens.clone())
    assert "layer_norm(" not in code
    assert relative_l2(found, model(tokens)[0]) < 1e-6
