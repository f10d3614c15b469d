"""Rotary embeddings that are written with complex numbers are rewritten in real ones."""

import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb

from farm_worker.speed.recipe import Recipe
from tests.support.rewriting import rewritten
from tests.support.tensors import relative_error


@pytest.mark.parametrize(("dtype", "is_rewritten"), [(torch.complex64, True), (torch.complex128, False)])
def test_a_complex_rotary_embedding_gives_the_stock_result(dtype, is_rewritten):
    def model(heads, turns):
        return [apply_rotary_emb(heads, turns, use_real=False)]

    heads = torch.randn(2, 5, 3, 8).bfloat16()
    turns = torch.randn(2, 5, 4, dtype=dtype)
    found, code = rewritten(model, Recipe(rewrites=True), heads, turns)
    assert ("<< 16" in code) == is_rewritten
    assert relative_error(found, model(heads, turns)[0]) < 1e-3
