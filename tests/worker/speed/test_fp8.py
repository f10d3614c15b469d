"""Outliers cost FP8 no more accuracy than ordinary values do."""

import pytest
import torch
from torch.nn import functional

from farm_worker.speed import flash_attention, fp8
from farm_worker.speed.distance import relative_l2


def linear_in_fp8(inputs, weight, bias=None, bound=None):
    if bound is None:
        bound = fp8.largest(inputs)
    return fp8.linear(*fp8.quantize(inputs, bound), weight, bias)


@pytest.mark.parametrize("outliers", ["none", "channels", "tokens", "weights"])
def test_a_layer_is_as_accurate_on_every_token_with_outliers_as_without(outliers):
    torch.manual_seed(0)
    inputs = torch.randn(1, 32, 256)
    weight = torch.randn(64, 256) / 16
    if outliers == "channels":
        inputs[..., :3] *= 100
    if outliers == "tokens":
        inputs[:, 0] *= 1e6
    if outliers == "weights":
        weight[0, 0] *= 300
    found = linear_in_fp8(inputs, weight)[0, :, 1:]
    wanted = (inputs @ weight.T)[0, :, 1:]
    assert max(map(relative_l2, found, wanted)) < 0.06


@pytest.mark.parametrize("outliers", ["none", "ignored channels", "rows", "aligned", "bias"])
def test_the_bound_on_a_gelu_holds_and_costs_no_accuracy(outliers):
    torch.manual_seed(0)
    inputs = torch.randn(1, 8, 1024)
    first = torch.randn(512, 1024) / 32
    second = torch.randn(32, 512)
    bias = torch.randn(512) * (1000 if outliers == "bias" else 1) - 1
    if outliers == "ignored channels":
        inputs[..., :4] = 200
        first[:, :4] = 0
    if outliers == "rows":
        first[:4] *= 10
    if outliers == "aligned":
        inputs[0, 0] = first[first.norm(dim=1).argmax()] * 1e4
    hidden = functional.gelu(linear_in_fp8(inputs, first, bias))
    loose = fp8.bound_of_linear(fp8.length(inputs), first, bias)
    tight = fp8.largest(hidden)
    assert (loose >= tight).all()

    def error_with(bound):
        return relative_l2(linear_in_fp8(hidden, second, bound=bound), hidden @ second.T)

    assert error_with(loose) < 1.25 * error_with(tight) < 0.06


@pytest.mark.parametrize("outliers", ["none", "channels", "shift", "tokens"])
def test_attention_is_as_accurate_with_outliers_as_without(outliers):
    heads = torch.randn(3, 1, 1024, 1, 128, generator=torch.Generator().manual_seed(0))
    query, key, value = heads
    centre = 0
    if outliers == "channels":
        heads[..., :3] *= 8
    if outliers == "shift":
        heads[1:, ..., :4] += 30
        centre = value.mean(1)
    if outliers == "tokens":
        value[:, 1::100] *= 3000
    scale = 2 / float((query[0, :, 0] @ (key - key.mean(1))[0, :, 0].T).std())
    wanted = flash_attention.attend(*heads.bfloat16(), scale)
    found = flash_attention.attend_in_fp8(*heads.bfloat16(), scale, 128)
    assert relative_l2(found - centre, wanted - centre) < 0.1


@pytest.mark.parametrize("size", [0, 1, 1000])
def test_a_query_or_key_that_the_sample_missed_is_not_clipped(size):
    query, key, value = torch.randn(3, 1, 100, 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    query[:, 0 :: flash_attention.SAMPLE_STRIDE] *= min(size, 1)
    query[:, 1, 0] *= size
    key[:, 2, 1] *= size
    heads = flash_attention.quantize_heads(query, key, value)
    for rounded, scale, wanted in [(heads.query, heads.query_scale, query), (heads.key, heads.key_scale, key)]:
        found = rounded.float() * scale[:, None, :, None]
        lengths = (found - found[:, :1]).norm(dim=-1) / 64**0.5
        assert torch.allclose(lengths, (wanted - wanted[:, :1]).float().norm(dim=-1), rtol=0.05)


def test_tokens_and_weights_in_any_layout_reach_the_product_as_cublas_takes_them(monkeypatch):
    multiply = torch._scaled_mm

    def as_cublas(tokens, matrix, *scales, **settings):
        assert tokens.is_contiguous() and matrix.T.is_contiguous()
        return multiply(tokens, matrix, *scales, **settings)

    monkeypatch.setattr(torch, "_scaled_mm", as_cublas)
    torch.manual_seed(0)
    inputs = torch.randn(1, 64, 16).transpose(1, 2)
    weight = torch.randn(64, 32).T
    assert relative_l2(linear_in_fp8(inputs, weight), inputs @ weight.T) < 0.06


def test_a_stand_in_multiplies_as_its_weight_did_and_holds_none_of_its_values():
    torch.manual_seed(0)
    inputs = torch.randn(1, 8, 32)
    weights = [torch.randn(16, 32).bfloat16() for _ in range(2)]
    stand_ins = [fp8.stand_in(weight) for weight in weights]
    assert stand_ins[0].data_ptr() == stand_ins[1].data_ptr()
    for weight, stand_in in zip(weights, stand_ins, strict=True):
        assert torch.equal(linear_in_fp8(inputs, stand_in), linear_in_fp8(inputs, weight))
        assert stand_in.isnan().all()
