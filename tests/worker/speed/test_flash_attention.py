"""The operator around FlashAttention-3, with torch's attention in the library's place."""

import sys
from types import SimpleNamespace

import torch
from torch.nn import functional

from farm_worker.speed import flash_attention


def plain(query, key, value, scale, **scales):
    heads_first = (heads.transpose(1, 2) for heads in (query, key, value))
    return functional.scaled_dot_product_attention(*heads_first, scale=scale).transpose(1, 2)


def test_calls_with_the_same_rows_in_another_order_each_get_their_own_result(monkeypatch):
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", SimpleNamespace(flash_attn_func=plain))
    heads = torch.randn(3, 2, 5, 1, 8).bfloat16()
    for rows in (heads, heads.flip(1)):
        assert torch.equal(flash_attention.flash._init_fn(*rows, None), plain(*rows, None))
