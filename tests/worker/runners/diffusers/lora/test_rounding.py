"""A faint LoRA keeps its whole strength in 16 bits."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from farm_worker.runners.diffusers.lora import Adapters, branches
from farm_worker.runners.diffusers.lora.rounding import add_keeping_strength, round_fairly
from tests.support.engine_harness import lora

WIDTH = 512


def strength_of(seen, wanted):
    """How much of a wanted change is in one that was seen."""
    return float((seen.double() * wanted).sum() / wanted.double().square().sum())


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(("dtype", "share"), [(torch.bfloat16, 1e-3), (torch.bfloat16, 3e-4), (torch.float16, 1e-4)])
def test_a_faint_lora_keeps_its_strength(tmp_path, monkeypatch, dtype, share, merge):
    monkeypatch.setattr(branches, "MOST_VALUES_AT_ONCE", 100 * WIDTH)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH)).to(dtype).requires_grad_(requires_grad=False)
    up = torch.randn(WIDTH, 8)
    down = torch.randn(8, WIDTH)
    save_file({"0.lora_up.weight": up, "0.lora_down.weight": down}, tmp_path / "faint.safetensors")
    scale = float(share * model[0].weight.float().norm() / (up @ down).norm())
    inputs = torch.randn(WIDTH, WIDTH, dtype=dtype)
    before = model(inputs)

    adapters = Adapters(SimpleNamespace(components={"transformer": model}), torch.device("cpu"))
    adapters.apply([lora(tmp_path / "faint.safetensors", scale)], lambda weight: None, merge=merge, fair_rounding=True)
    wanted = scale * inputs.float() @ (up @ down).T
    assert strength_of(model(inputs).float() - before, wanted) == pytest.approx(1, abs=0.04)
    adapters.remove()
    assert torch.equal(model(inputs), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fair_rounding_gives_a_neighbour_and_leaves_what_needs_none(dtype):
    values = torch.randn(10_000, generator=torch.Generator().manual_seed(0)) + 5
    assert ((round_fairly(values, dtype) - values).abs() < torch.finfo(dtype).eps * values).all()
    nan_with_every_bit = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    special = torch.cat([values.to(dtype).float(), torch.tensor([0, torch.inf, -torch.inf]), nan_with_every_bit])
    torch.testing.assert_close(round_fairly(special, dtype), special.to(dtype), atol=0, rtol=0, equal_nan=True)


def test_a_strong_lora_is_rounded_to_the_nearest():
    weight, change = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0))
    weight = weight.bfloat16()
    assert torch.equal(add_keeping_strength(weight, 0.1 * change), (weight + 0.1 * change).bfloat16())
