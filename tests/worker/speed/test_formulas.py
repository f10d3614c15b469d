"""The formulas agree with torch's own layers, whatever their inputs' mean."""

import pytest
import torch
from torch.nn import functional

from farm_worker.speed import formulas
from farm_worker.speed.distance import relative_l2

EPS = 1e-5
OFFSETS = {
    "none": lambda values: values,
    "a large mean": lambda values: values + 1000,
    "a large mean in each row": lambda values: values + torch.tensor([1000, -3000]).view(2, 1, 1, 1),
    "a huge first value": lambda values: values.flatten().index_fill(0, torch.tensor(0), 1e5).view_as(values),
}


@pytest.fixture(params=OFFSETS.values(), ids=OFFSETS)
def values(request):
    torch.manual_seed(0)
    return request.param(torch.randn(2, 16, 48, 64))


def test_a_layer_norm_agrees_with_double_precision(values):
    weight, bias = torch.randn(2, 64)
    wanted = functional.layer_norm(values.double(), (64,), weight.double(), bias.double(), EPS)
    assert relative_l2(formulas.layer_norm(values, weight, bias, EPS), wanted) < 5e-4


def test_a_group_norm_agrees_with_double_precision(values):
    weight, bias = torch.randn(2, 16)
    wanted = functional.group_norm(values.double(), 4, weight.double(), bias.double(), EPS)
    assert relative_l2(formulas.group_norm(values, 4, 16, weight, bias, EPS), wanted) < 5e-4


def test_gelu_agrees_with_double_precision_at_every_size():
    sizes = torch.logspace(-30, 38, 2000)
    values = torch.cat([-sizes, sizes, torch.linspace(-12, 12, 2001)])
    wanted = functional.gelu(values.double(), approximate="tanh")
    assert torch.allclose(formulas.gelu(values).double(), wanted, rtol=1e-5, atol=1e-12)
