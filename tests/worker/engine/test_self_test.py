"""The engine's own render finds a broken worker, and leaves a sound one's jobs as they were."""

import numpy as np
import pytest
import torch

from farm.spec.memory_mode import MemoryMode
from farm_worker.protocol import SelfTest, SelfTested
from tests.support import faulty, tiny
from tests.support.engine_harness import EngineHarness

JOB = {"prompt": "a red circle moving left", "quality": "exact", "num_inference_steps": 4}


def fault_of(harness, model="model"):
    harness.engine.obey(SelfTest(model))
    report = harness.reports[-1]
    assert isinstance(report, SelfTested)
    assert report.model == model
    return report.fault


@pytest.mark.slow
def test_it_finds_what_would_fail_every_job(tmp_path, monkeypatch):
    harness = EngineHarness(faulty.saved(tmp_path / "model"), tmp_path / "work")
    causes = {
        faulty.BUG: "a bug in the solver",
        faulty.NAN: "non-finite",
        faulty.NEVER_FITS: "memory",
    }
    for fault, cause in causes.items():
        monkeypatch.setenv("EVERY_JOB_FAULT", str(fault))
        assert cause in fault_of(harness)
    monkeypatch.delenv("EVERY_JOB_FAULT")
    assert fault_of(harness) is None


@pytest.mark.parametrize("memory_mode", [MemoryMode.NONE, MemoryMode.TILED])
def test_a_job_in_the_engine_is_not_disturbed(demo, memory_mode):
    wanted = demo.render(**JOB)
    take = demo.start(**JOB, memory_mode=memory_mode)
    demo.run_until(lambda: take.task.computed == 3)
    assert fault_of(demo) is None
    assert take.task.computed == 3
    assert np.array_equal(take.frames(), wanted)


@pytest.mark.slow
def test_it_renders_with_a_model_that_needs_a_picture_and_compiles_nothing(harness_of):
    from torch._dynamo.utils import counters

    harness, _ = harness_of(tiny.wan_i2v, compile="on")
    graphs = counters["stats"]["unique_graphs"]
    assert fault_of(harness) is None
    assert counters["stats"]["unique_graphs"] == graphs

    harness.pipeline.transformer.proj_out.bias.data.fill_(torch.nan)
    assert "non-finite" in fault_of(harness)


def test_without_the_model_it_tests_the_arithmetic(demo, monkeypatch):
    assert fault_of(demo, "absent") is None
    product = torch.Tensor.__matmul__
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: product(a, b) + a.is_floating_point())
    assert "multiplied" in fault_of(demo, "absent")
