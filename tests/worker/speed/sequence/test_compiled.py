"""Split calls in compiled code, with the rewrites but without Inductor, and with sparse attention's reference."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from farm_worker.speed import backend, flash_attention
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.sequence.group import Alone
from farm_worker.speed.sequence.launcher import Split
from farm_worker.speed.sparse import attention, check, scope
from farm_worker.speed.verifying.trials import distance
from tests.support import split_calls

pytestmark = pytest.mark.slow
COMPILED = Recipe(compiled=True, rewrites=True)
ROUNDING = 1e-5


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Every graph that is compiled."""
    compiled = []
    monkeypatch.setattr(backend, "compile_fx", lambda module, *_, **__: compiled.append(module) or module)
    torch.compiler.reset()
    yield compiled
    torch.compiler.reset()


def test_one_more_graph_serves_every_rank_of_every_group(ranks_of, graphs):
    ranks, call = ranks_of(split_calls.wan, COMPILED)
    wanted = ranks.unsplit(call)
    ranks.executors[1].rehearse_split(call, Split(COMPILED, 2))
    assert len(graphs) == 2
    for size in (2, 4, 3):
        launched = ranks.launch(call, Split(COMPILED, size))[0].result()
        assert launched.compiled
        assert distance(launched.output(), wanted) < ROUNDING
    assert distance(ranks.unsplit(call), wanted) == 0
    assert len(graphs) == 2


def test_a_plan_may_name_layers_inside_a_compiled_block(ranks_of, graphs):
    ranks, call = ranks_of(split_calls.helios)
    wanted = ranks.unsplit(call)
    ranks.owner.rehearse_split(call, Split(COMPILED, 2))
    rehearsed = len(graphs)
    assert distance(ranks.launch(call, Split(COMPILED, 3))[0].result().output(), wanted) < ROUNDING
    assert ranks.sent_bytes
    assert len(graphs) == rehearsed


def test_sparse_attention_sees_the_tokens_in_order_and_tallies_every_ranks_heads(ranks_of, graphs, monkeypatch):
    monkeypatch.setattr(scope, "FROM_TOKENS", 256)
    monkeypatch.setattr(flash_attention, "FP8_FROM_TOKENS", 256)
    monkeypatch.setattr(attention, "CHANNELS", (16,))
    monkeypatch.setattr(attention, "DTYPES", (torch.float32,))
    monkeypatch.setattr(check, "BOUND", 10)
    sparse = replace(COMPILED, sparse_attention=True)
    ranks, call = ranks_of(partial(split_calls.flux, tokens=640), sparse)
    wanted = ranks.owner.launch(call, replayable=False)
    assert wanted.attention.density.value < 1

    split = Split(sparse, 2)
    # These ranks are threads. While one compiles, torch would take the other for traced code too.
    for rank in range(split.size):
        ranks.executors[rank].launch_split(call, split, Alone(rank, split.size))
    compiled_alone = len(graphs)
    found = ranks.launch(call, split)[0].result()
    assert len(graphs) == compiled_alone
    assert distance(found.output(), wanted.output()) < ROUNDING
    assert found.attention.density.count == wanted.attention.density.count == 6
    assert found.attention.density.value == wanted.attention.density.value
