"""A compiled `fast` job on the CPU, with the plain reference in the kernels' place and sizes that suit `demo`."""

import numpy as np
import pytest
import torch

from farm.models.presets import DEMO_SOURCE
from farm_worker.speed import backend, flash_attention
from farm_worker.speed.sparse import attention, check, checked, scope, support
from tests.support.engine_harness import EngineHarness

pytestmark = pytest.mark.slow
SIZE = {"width": 256, "height": 256}
"""320 tokens, which are five blocks."""
JOB = SIZE | {"prompt": "a red circle", "num_inference_steps": 5, "quality": "fast", "compute_share": 1}
HEADS_IN_A_STEP = 2 * 6 * 4
"""Calls, layers and heads."""


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "compile_fx", lambda module, *_, **__: module)  # the rewrites, without Inductor
    monkeypatch.setattr(support, "runs_on", lambda device: True)
    monkeypatch.setattr(scope, "FROM_TOKENS", 256)
    monkeypatch.setattr(flash_attention, "FP8_FROM_TOKENS", 256)
    monkeypatch.setattr(attention, "CHANNELS", (48,))
    monkeypatch.setattr(attention, "DTYPES", (torch.float32,))
    yield EngineHarness(DEMO_SOURCE, tmp_path, compile="on", sizes=[(256, 256)])
    torch.compiler.reset()


def test_a_job_reports_its_checks_resumes_to_the_same_file_and_outlives_a_broken_kernel(engine, monkeypatch):
    take = engine.start(**JOB)
    frames = take.frames()
    measured = take.metrics().approximation
    assert take.task.approximation.attention.density.count == 4 * HEADS_IN_A_STEP
    assert measured.attention_density < 1
    assert 0 < measured.attention_error < check.BOUND
    assert measured.cache_error is None

    resumed = engine.start(take.chunks()[:5], **JOB)
    assert np.array_equal(resumed.frames(), frames)
    assert resumed.task.replayed == 5

    def refuse(heads, layout):
        raise ValueError("out of shared memory")

    monkeypatch.setattr(checked, "blocks_of", refuse)
    dense = engine.start(**JOB)
    assert 0 < np.abs(dense.frames().astype(int) - frames).mean() < 3
    assert dense.metrics().compiled
    assert dense.metrics().approximation.attention_density is None
    (note,) = engine.notes()
    assert "without sparse attention" in note
    assert "out of shared memory" in note


def test_only_fast_is_sparse_and_a_models_option_turns_that_off(engine):
    def is_sparse(name, quality):
        model = engine.engine.models.loaded[name]
        return model.recipes.resolve(quality, model.card.abilities).sparse_attention

    engine.load("dense", DEMO_SOURCE, sparse_attention=False)
    assert is_sparse("model", "fast")
    assert not is_sparse("model", "lossless")
    assert not is_sparse("dense", "fast")
