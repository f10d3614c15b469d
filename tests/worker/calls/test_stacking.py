"""Calls whose prompts differ in length stack, and each gets the answer that it would get alone."""

from dataclasses import replace

import diffusers
import pytest
import torch

from farm_worker.calls import stacking
from farm_worker.calls.call import Call, Denoiser, Position
from farm_worker.calls.executor import StockExecutor

DENOISER = Denoiser("transformer", "Transformer", (), "cpu")
WIDTH = 16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def call_of(*args, **kwargs):
    return Call(DENOISER, args, kwargs | {"return_dict": False}, None, Position(), 0)


def qwen_call(tokens, *, hidden=0, width=WIDTH, shape=(1, 2, 3), mask_name="encoder_hidden_states_mask"):
    """Its pipeline gives no mask unless some tokens are hidden."""
    mask = (torch.arange(tokens)[None] < tokens - hidden).long() if hidden else None
    return call_of(
        hidden_states=torch.randn(1, 6, 16),
        timestep=torch.rand(1),
        encoder_hidden_states=torch.randn(1, tokens, width),
        img_shapes=[[shape]],
        **{mask_name: mask},
    )


def z_image_call(*lengths, side=4, width=WIDTH):
    latents = [torch.randn(4, 1, side, side) for _ in lengths]
    return call_of(latents, torch.rand(len(lengths)), [torch.randn(length, width) for length in lengths])


def assert_stacks(model, calls):
    run = StockExecutor({"transformer": model}).run
    assert all(stacking.compatible(calls[0], call) for call in calls[1:])
    shares = stacking.split(run(stacking.stack(calls)), calls)
    torch.testing.assert_close(shares, [run(call) for call in calls])


@pytest.mark.parametrize("lengths", [(3, 9, 40), (5, 5, 5)])
def test_prompts_of_any_length_stack_behind_a_mask(lengths):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (8, 4, 4)}
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=2, joint_attention_dim=WIDTH, **sizes
    )
    assert_stacks(model, [qwen_call(length, hidden=index) for index, length in enumerate(lengths)])


@pytest.mark.parametrize("lengths", [[(3,), (40,), (70,)], [(3, 1), (40, 5)]], ids=["one row", "guided"])
def test_rows_that_are_given_as_lists_stack(lengths):
    sizes = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [8, 4, 4], "axes_lens": [128, 8, 8]}
    model = diffusers.ZImageTransformer2DModel(
        in_channels=4, n_layers=2, n_refiner_layers=1, cap_feat_dim=WIDTH, **sizes
    )
    assert_stacks(model, [z_image_call(*rows) for rows in lengths])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (qwen_call(3), qwen_call(9, width=8)),
        (qwen_call(3), qwen_call(9, shape=(1, 3, 2))),
        (qwen_call(3, mask_name="attention_mask"), qwen_call(9, mask_name="attention_mask")),
        (z_image_call(3), z_image_call(3, side=8)),
        (z_image_call(3), z_image_call(3, width=8)),
        (z_image_call(3), z_image_call(3, 3)),
    ],
    ids=["width", "picture", "unknown mask", "listed picture", "listed width", "listed rows"],
)
def test_calls_that_differ_in_more_than_a_prompts_length_do_not_stack(one, other):
    assert not stacking.compatible(one, other)
    assert not stacking.compatible(other, one)


def test_a_stack_has_the_position_of_the_call_that_is_least_far_on():
    positions = [Position(step=3, steps=4), Position(step=5, steps=50), Position(step=2, steps=8)]
    calls = [replace(qwen_call(3), position=position) for position in positions]
    assert stacking.stack(calls).position == positions[1]
