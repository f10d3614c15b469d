"""By default, a GPU renders its first pictures uncompiled, and gets ready for the rest between jobs."""

import numpy as np
import torch

from farm_worker.speed import backend
from tests.support import gpu, tiny
from tests.support.planted import verdicts

JOB = {"prompt": "red", "num_inference_steps": 6, "width": 32, "height": 32}


def test_jobs_can_come_between_any_two_graphs_of_a_rehearsal(monkeypatch, tmp_path):
    graphs = []

    def without_inductor(module, *args, **kwargs):
        graphs.append(module)
        return module

    monkeypatch.setattr(backend, "compile_fx", without_inductor)
    torch.compiler.reset()
    try:
        with gpu.gpu_engine(tiny.saved(tiny.flux, tmp_path / "model"), tmp_path / "work", compile="auto") as engine:
            first = engine.render(**JOB)
            assert graphs == []
            for most in (1, 2, 3):
                engine.engine.rehearse(is_wanted=lambda most=most: len(graphs) >= most)
                assert np.array_equal(engine.render(**JOB), first)

            engine.engine.rehearse(is_wanted=lambda: False)
            assert {verdict.part for verdict in verdicts(engine)} == {"transformer", "vae"}
            take = engine.start(**JOB)
            assert np.abs(take.frames().astype(int) - first).mean() < 2
            assert take.metrics().compiled
    finally:
        torch.compiler.reset()
