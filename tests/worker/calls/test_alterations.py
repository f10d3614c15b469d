"""A denoiser counts as altered while it has another hook, processor or setting, and not after ordinary calls."""

import diffusers
import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook

from farm_worker.calls.alterations import Alterations
from tests.support.tiny.video import WAN


def hook_by_torch(model):
    return model.blocks[0].register_forward_pre_hook(lambda layer, inputs: None).remove


def hook_by_diffusers(model):
    registry = HookRegistry.check_if_exists_or_initialize(model.blocks[1].ffn)
    registry.register_hook(ModelHook(), "idle")
    return lambda: registry.remove_hook("idle")


def wrap_forward(model):
    layer = model.proj_out
    forward = layer.forward
    layer.forward = lambda states: forward(states)
    return lambda: delattr(layer, "forward")


def swap_processor(model):
    attention = model.blocks[0].attn1
    processor = attention.processor
    attention.processor = object()
    return lambda: setattr(attention, "processor", processor)


def change_config(model):
    eps = model.config.eps
    model.register_to_config(eps=1.0)
    return lambda: model.register_to_config(eps=eps)


@pytest.mark.parametrize("alter", [hook_by_torch, hook_by_diffusers, wrap_forward, swap_processor, change_config])
def test_an_alteration_exists_until_it_is_undone(alter):
    model = diffusers.WanTransformer3DModel(**WAN)
    alterations = Alterations(model)
    undo = alter(model)
    assert alterations.exist()
    undo()
    assert not alterations.exist()


def test_a_call_alters_nothing():
    model = diffusers.WanTransformer3DModel(**WAN)
    alterations = Alterations(model)
    with torch.no_grad(), model.cache_context("cond"):
        model(torch.zeros(1, 16, 1, 2, 2), torch.ones(1), torch.zeros(1, 4, WAN["text_dim"]))
        assert not alterations.exist()
