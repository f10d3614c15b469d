"""Compiled attention with a mask of padding runs on FlashAttention-3, and equals torch's own."""

from importlib import import_module

import pytest
import torch
from torch.nn import functional

from farm_worker.speed.backend import Backend
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.recipe import Recipe

TOKENS = 8300


def attend(query, key, value, visible):
    mask = visible[:, None, None, :] & visible[:, None, :, None]
    return functional.scaled_dot_product_attention(query, key, value, mask)


@pytest.mark.parametrize(("in_fp8", "tolerance"), [(False, 0.01), (True, 0.1)])
def test_each_row_attends_to_its_own_visible_tokens(spy, in_fp8, tolerance):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("FlashAttention-3 needs a Hopper GPU")
    calls = spy(import_module("fa3_fwd_interface"), "flash_attn_with_kvcache", lambda *heads: len(heads))
    torch.manual_seed(0)
    heads = [torch.randn(4, 2, TOKENS, 128, device="cuda").bfloat16() for _ in range(3)]
    shares = torch.tensor([1, 0.5, 0.01, 0], device="cuda")
    visible = torch.rand(4, TOKENS, device="cuda") < shares[:, None]
    recipe = Recipe(compiled=True, attention_kernel="FlashAttention-3", fp8_attention=in_fp8)

    found = torch.compile(attend, backend=Backend(recipe), dynamic=True)(*heads, visible)

    assert len(calls) == 1
    for row in range(3):
        alone = functional.scaled_dot_product_attention(*(head[row][:, visible[row]].float() for head in heads))
        assert relative_l2(found[row][:, visible[row]], alone) < tolerance
    assert not found.transpose(1, 2)[~visible].any()
