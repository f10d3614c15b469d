"""What the base for users' own runners makes of their modules and their descriptions."""

from pathlib import Path

import pytest
import torch
from torch import nn

from farm.spec.card import Options
from farm_worker.protocol import Snapshot
from farm_worker.runners.runner import InvalidModel
from farm_worker.runners.torch_runner import Description, TorchRunner

SIZE = {"width": 8, "height": 8}


def runner_of(modules, *, denoisers=(), dtype=None, **described):
    class Own(TorchRunner):
        denoiser_names = denoisers

        def load(self, source):
            return modules

        def describe(self):
            return Description(SIZE, **described)

        def generate(self, job):
            raise NotImplementedError

    return Own(Snapshot(Path(), {}, "revision", size=0), Options(dtype=dtype), torch.device("cpu"), print)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_complex_rotary_table_keeps_its_imaginary_part(dtype):
    turns = torch.polar(torch.ones(4), torch.arange(4.0))
    layer = nn.Linear(2, 2)
    layer.register_buffer("turns", turns.clone())
    runner_of({"flow": layer}, dtype=dtype)
    assert layer.turns.is_complex()
    assert torch.equal(layer.turns, turns)
    assert layer.weight.dtype == getattr(torch, dtype)


def test_its_size_counts_tied_weights_once_and_tables_that_are_not_saved():
    layer = nn.Linear(4, 4, bias=False)
    layer.register_buffer("table", torch.ones(100), persistent=False)
    tied = nn.Linear(4, 4, bias=False)
    tied.weight = layer.weight
    assert runner_of({"first": layer, "second": tied}).traits.weights_bytes == 4 * (16 + 100)


def test_a_denoiser_that_was_not_loaded_is_named():
    with pytest.raises(InvalidModel, match=r"denoiser_names.*'flwo'.*Did you mean 'flow'"):
        runner_of({"flow": nn.Identity()}, denoisers=["flwo"])


def test_a_required_input_that_has_no_kind_is_named():
    with pytest.raises(InvalidModel, match=r"required_inputs.*'image'"):
        runner_of({}, required_inputs=["image"])
