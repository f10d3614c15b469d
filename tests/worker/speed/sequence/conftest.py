"""Ranks for the tests of split calls."""

import pytest
import torch

from tests.support.split_calls import LOSSLESS, Ranks


@pytest.fixture
def ranks_of(tmp_path):
    """Takes a function that builds a denoiser and its arguments. Returns the ranks, and the call."""

    def make(build, recipe=LOSSLESS):
        torch.manual_seed(0)
        model, arguments = build()
        ranks = Ranks(model, tmp_path, recipe)
        return ranks, ranks.call(arguments)

    return make
