"""A model's first pictures don't wait for the compiler, which works while the engine is idle."""

import numpy as np
import pytest
import torch

from farm_worker.engine.cold_start import ColdStart
from farm_worker.speed import backend
from tests.support import tiny
from tests.support.planted import outcomes, verdicts

pytestmark = pytest.mark.slow

JOB = {"prompt": "red", "num_inference_steps": 3, "width": 32, "height": 32}
EAGER_JOBS = 3


@pytest.fixture
def graphs(monkeypatch):
    """Gains each graph that is traced. Inductor is left out, since it would take minutes."""
    traced = []

    def keep(module, *args, **kwargs):
        traced.append(module)
        return module

    monkeypatch.setattr(backend, "compile_fx", keep)
    torch.compiler.reset()
    yield traced
    torch.compiler.reset()


@pytest.fixture
def cold(harness_of, graphs):
    """As a GPU's worker starts by default."""
    harness, _ = harness_of(tiny.flux, compile="on")
    harness.model.cold_start = ColdStart(EAGER_JOBS)
    return harness


def runs_compiled(harness, **job):
    take = harness.start(**JOB | job)
    take.frames()
    return take.metrics().compiled


def test_the_first_picture_is_the_stock_one_and_idle_time_compiles_and_verifies_for_the_rest(cold, graphs):
    first = cold.render(**JOB)
    assert graphs == verdicts(cold) == []

    cold.engine.rehearse(is_wanted=lambda: len(graphs) == 1)
    assert len(graphs) == 1
    assert np.array_equal(cold.render(**JOB), first)
    assert len(graphs) == 1

    cold.engine.rehearse(is_wanted=lambda: False)
    assert outcomes(cold) == {"compiled": True, "rewrites": True}
    assert verdicts(cold)[-1].phases == ["early", "late"]
    counts = (len(graphs), len(verdicts(cold)))
    assert runs_compiled(cold)
    assert (len(graphs), len(verdicts(cold))) == counts
    assert np.array_equal(cold.render(**JOB, quality="exact"), first)
    assert cold.notes() == []


def test_a_worker_that_is_never_idle_compiles_after_a_few_jobs(cold):
    assert [runs_compiled(cold) for _ in range(EAGER_JOBS + 1)] == [False] * EAGER_JOBS + [True]


@pytest.mark.parametrize("resumes", [False, True])
def test_a_job_that_resumes_or_asks_for_another_quality_ends_the_cold_start(cold, resumes):
    first = cold.start(**JOB)
    first.frames()
    assert runs_compiled(cold, **{"journal": first.chunks()[:1]} if resumes else {"quality": "fast"})
    assert runs_compiled(cold)


def test_a_rehearsal_that_fails_is_not_repeated_and_costs_no_job(cold, monkeypatch):
    cold.render(**JOB)
    with monkeypatch.context() as patch:
        patch.setattr(cold.model.runner, "render", lambda *arguments: 1 / 0)
        cold.engine.rehearse(is_wanted=lambda: False)
    assert cold.model.cold_start.to_rehearse is None
    assert runs_compiled(cold)
