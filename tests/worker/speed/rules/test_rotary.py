"""Rewritten rotary embeddings give the stock result."""

import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_ltx2 import apply_split_rotary_emb

from farm_worker.speed.distance import relative_l2
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rewrites import rewrite
from tests.support.rewriting import rewritten


@pytest.mark.parametrize(("dtype", "is_rewritten"), [(torch.complex64, True), (torch.complex128, False)])
def test_a_complex_rotary_embedding_gives_the_stock_result(dtype, is_rewritten):
    def model(heads, turns):
        return [apply_rotary_emb(heads, turns, use_real=False)]

    heads = torch.randn(2, 5, 3, 8).bfloat16()
    turns = torch.randn(2, 5, 4, dtype=dtype)
    found, code = rewritten(model, Recipe(rewrites=True), heads, turns)
    assert ("<< 16" in code) == is_rewritten
    assert relative_l2(found, model(heads, turns)[0]) < 1e-3


@pytest.mark.parametrize(("pair_axis", "is_rewritten"), [(-1, True), (-2, False)], ids=["neighbours", "halves"])
def test_a_real_rotary_embedding_gives_the_stock_result(pair_axis, is_rewritten):
    def model(heads, cos, sin):
        return [apply_rotary_emb(heads, (cos, sin), use_real_unbind_dim=pair_axis)]

    tensors = torch.randn(2, 3, 5, 8), torch.randn(5, 8), torch.randn(5, 8)
    found, code = rewritten(model, Recipe(rewrites=True), *tensors)
    assert (".flip(" in code) == is_rewritten
    assert torch.equal(found, model(*tensors)[0])


def test_heads_that_are_widened_and_then_read_in_halves_are_stored_narrow():
    def model(tokens, cos, sin):
        return [apply_split_rotary_emb(tokens * 2, (cos, sin))]

    tensors = torch.randn(1, 5, 48).bfloat16(), torch.randn(1, 3, 5, 8), torch.randn(1, 3, 5, 8)
    found, code = rewritten(model, Recipe(rewrites=True), *tensors)
    assert "farm.stored" in code
    assert torch.equal(found, model(*tensors)[0])


def test_heads_that_are_read_off_a_table_get_fixed_sizes_while_tokens_stay_free():
    layer = torch.nn.Linear(4, 48)
    shapes = []

    def backend(module, inputs):
        rewrite(module, Recipe())
        reshaped = module.graph.find_nodes(op="call_method", target="reshape")[0]
        shapes.append([str(size) for size in reshaped.meta["example_value"].shape[-2:]])
        return module

    def model(tokens, table):
        return apply_split_rotary_emb(layer(tokens), (table, table))

    compiled = torch.compile(model, backend=backend, dynamic=True)
    with torch.no_grad():
        for length in (5, 7):
            tensors = torch.randn(1, length, 4), torch.randn(1, 3, length, 8)
            assert torch.equal(compiled(*tensors), model(*tensors))
    assert shapes == [["3", "16"]]
