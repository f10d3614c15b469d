"""A mask that only hides padding goes to the fast kernel, and any other mask stays with torch's."""

import pytest
import torch
from torch.nn import functional

from farm_worker.speed import flash_attention
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.recipe import Recipe
from tests.support.rewriting import rewritten

FLASH = Recipe(attention_kernel="FlashAttention-3")
ROWS = 3
HEADS = 2
TOKENS = 12


def squared(visible):
    keys = visible.view(ROWS, 1, 1, TOKENS).repeat(1, 1, TOKENS, 1)
    return (keys & keys.transpose(2, 3)).bool()


def with_first_key_shown(mask):
    mask[:, :, :, 0] = True
    return mask


def hidden_afterwards(visible):
    mask = squared(visible)
    visible.zero_()
    return mask


PADDING = {
    "keys": lambda visible: visible[:, None, None, :],
    "keys of every row": lambda visible: visible[:1],
    "keys, expanded": lambda visible: visible[:, None, None, :].expand(ROWS, HEADS, TOKENS, TOKENS),
    "queries": lambda visible: visible[:, None, :, None].expand(-1, -1, -1, TOKENS),
    "both, repeated": squared,
    "both, multiplied": lambda visible: visible[:, None, None, :] * visible.flip(1)[:, None, :, None],
    "keys, changed in place": lambda visible: with_first_key_shown(visible[:, None, None, :].clone()),
}
OTHERS = {
    "causal": lambda visible: squared(visible) & torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril(),
    "causal, by keyword": lambda visible: squared(visible).logical_and(other=torch.ones(TOKENS, TOKENS).tril().bool()),
    "either": lambda visible: visible[:, None, None, :] | visible[:, None, :, None],
    "by head": lambda visible: torch.stack([visible, visible.flip(1)], 1)[:, :, None, :],
    "a bias": lambda visible: visible[:, None, None, :].bfloat16(),
    "tiled": lambda visible: visible[:, None, None, :6].repeat(1, 1, TOKENS, 2),
    "both, changed in place": lambda visible: with_first_key_shown(squared(visible)),
    "its source changed in place": hidden_afterwards,
}


@pytest.fixture(autouse=True)
def few_keys_are_enough(monkeypatch):
    monkeypatch.setattr(flash_attention, "FROM_KEYS", 1)
    monkeypatch.setattr(flash_attention, "FP8_FROM_TOKENS", 1)
    torch.manual_seed(0)
    torch.compiler.reset()


def attend_both_ways(make_mask, recipe):
    """The rewritten attention's error, and whether the fast kernel made its result."""

    def model(query, key, value, visible):
        return [functional.scaled_dot_product_attention(query, key, value, make_mask(visible))]

    heads = [torch.randn(ROWS, HEADS, TOKENS, 64).bfloat16() for _ in range(3)]
    visible = torch.rand(ROWS, TOKENS) < 0.6
    visible[-1] = False
    found, code = rewritten(model, recipe, *heads, visible.clone())
    return relative_l2(found, model(*heads, visible)[0]), "farm.flash" in code


@pytest.mark.parametrize("make_mask", PADDING.values(), ids=PADDING)
def test_padding_anywhere_is_hidden_by_the_fast_kernel(make_mask):
    error, is_fast = attend_both_ways(make_mask, FLASH)
    assert is_fast
    assert error < 0.01


def test_padding_is_hidden_in_fp8_too():
    error, is_fast = attend_both_ways(squared, Recipe(attention_kernel="FlashAttention-3", fp8_attention=True))
    assert is_fast
    assert 0.01 < error < 0.1


def test_a_mask_may_be_made_on_another_device_than_the_heads():
    def model(heads, visible):
        return [functional.scaled_dot_product_attention(heads, heads, heads, squared(visible).to(heads.device))]

    heads = torch.empty(ROWS, HEADS, TOKENS, 64, dtype=torch.bfloat16, device="meta")
    found, code = rewritten(model, FLASH, heads, torch.rand(ROWS, TOKENS) < 0.6)
    assert found.device == heads.device
    assert "farm.flash" in code


@pytest.mark.parametrize("make_mask", OTHERS.values(), ids=OTHERS)
def test_any_other_mask_gives_the_stock_result(make_mask):
    assert attend_both_ways(make_mask, FLASH) == (0, False)
