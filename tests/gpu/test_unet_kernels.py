"""The kernels for UNets and VAEs agree with single precision, by themselves and in compiled blocks."""

import pytest
import torch

from farm_worker.speed import unet_operators
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.regions import compile_by
from tests.support.unet_blocks import BLOCKS

TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 8e-3}


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def on_gpu(value):
    return value.cuda() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("shape", "groups", "in_resnet"),
    [
        ((3, 19, 17, 320), 32, True),
        ((2, 8, 8, 2560), 32, True),
        ((1, 300, 310, 128), 32, False),
        ((1, 3, 1, 24), 4, False),
    ],
)
def test_a_group_norm_of_values_with_a_large_mean(shape, groups, in_resnet, dtype):
    rows, *_, channels = shape
    pictures = (random(*shape) + 50).to(dtype)
    offsets = random(rows, channels) if in_resnet else None
    weight, bias = random(2, channels).to(dtype)
    arguments = (pictures, offsets, groups, weight, bias, 1e-5, in_resnet)
    found = unet_operators.group_norm(*map(on_gpu, arguments))
    assert relative_l2(found.cpu(), unet_operators.group_norm(*arguments)) < TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("tokens", [1, 333, 3000])
def test_a_gated_layer_with_any_number_of_tokens(tokens, dtype):
    layer = [part.to(dtype) for part in (random(2, tokens, 320), random(2560, 320) / 8, random(2560))]
    if not unet_operators.suits_geglu(layer[1].cuda()):
        pytest.skip("It needs a Hopper GPU")
    found = unet_operators.linear_geglu(*map(on_gpu, layer))
    wanted = unet_operators.linear_geglu(*(part.float() for part in layer))
    assert relative_l2(found.cpu(), wanted) < TOLERANCES[dtype]


def check_narrow_attention(query, key, value, dtype):
    heads = [tensor.to(dtype) for tensor in (query, key, value)]
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("It needs a Hopper GPU")
    scale = query.shape[-1] ** -0.5
    found = unet_operators.narrow_attention(*map(on_gpu, heads), scale)
    wanted = unet_operators.narrow_attention(*(tensor.float() for tensor in heads), scale)
    assert relative_l2(found.cpu(), wanted) < TOLERANCES[dtype]


@pytest.mark.parametrize(("channels", "dtype"), [(40, torch.float16), (48, torch.float16), (40, torch.bfloat16)])
@pytest.mark.parametrize(("queries", "keys"), [(333, 77), (384, 128), (128, 640), (512, 512)])
def test_narrow_heads_with_any_number_of_tokens(queries, keys, channels, dtype):
    check_narrow_attention(3 * random(2, queries, 3, channels), *random(2, 2, keys, 3, channels), dtype)


@pytest.mark.parametrize("lead", [-200, 8, 11, 12, 20, 200])
def test_narrow_heads_with_one_far_key_that_leads_the_others(lead):
    """Each key's first channel is added to its scores. Only key 400's differs, by `lead`."""
    shape = (1, 512, 2, 40)  # rows, tokens, heads, channels
    query, key, value = random(3, *shape).unbind()
    query[..., 0] = 40**0.5  # which cancels the softmax's scale
    key[..., 0] = -30
    key[:, 400, :, 0] += lead
    check_narrow_attention(query, key, value, torch.float16)


@pytest.mark.parametrize("name", BLOCKS)
@torch.no_grad()
def test_a_compiled_block_gives_the_stock_result_every_time(name, monkeypatch):
    monkeypatch.setattr(unet_operators, "NARROW_FROM_KEYS", 32)
    block, inputs = BLOCKS[name]()
    wanted = block(*inputs)[0]
    compiled = compile_by(Recipe(compiled=True, rewrites=True), block.cuda().half())
    inputs = [tensor.cuda().half() for tensor in inputs]
    found = compiled(*inputs)[0]
    assert relative_l2(found.cpu(), wanted) < 2 * TOLERANCES[torch.float16]
    assert torch.equal(compiled(*inputs)[0], found)
