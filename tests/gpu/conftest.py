"""Marks the tests in this folder `gpu`, skips them without CUDA, and lets them see which kernels run."""

import functools
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from farm_worker.speed.graphs import Graphs


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA GPU"))


@pytest.fixture
def spy(monkeypatch):
    """`spy(owner, name, describe)` gives a list, which gains `describe(*arguments)` at each call of that function."""

    def watch(owner, name, describe):
        original = getattr(owner, name)
        seen = []

        @functools.wraps(original)
        def watched(*arguments, **keywords):
            seen.append(describe(*arguments))
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, watched)
        return seen

    return watch


@pytest.fixture
def replays_of(spy):
    """For each part of a pipeline, a list that gains a CUDA graph's identity each time that it is replayed."""
    seen = defaultdict(list)
    spy(Graphs, "_replay", lambda graphs, graph, call: seen[call.denoiser.name].append(id(graph)))
    return seen


@pytest.fixture
def replays(replays_of):
    return replays_of["transformer"]
