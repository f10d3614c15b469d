"""What a GPU does at `lossless`, as far as a CPU can: the rewrites, and the VAE's half-precision twin."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from farm_worker.runners.diffusers import model
from farm_worker.speed import backend
from farm_worker.speed.decoder import Decoder
from tests.worker.test_conformance import CASES, result

FAMILIES = ["sdxl", "sd3", "flux.1", "flux.2", "qwen-image", "z-image", "ltx", "cogvideox", "hunyuan-video"]


@pytest.fixture(autouse=True)
def nothing_compiled():
    """Torch would hand this file's graphs to other tests, and theirs to these."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("family", [*FAMILIES, "wan-vace", "skyreels-v2", "stable-audio"])
def test_a_family_renders_near_its_exact_result_with_no_fallback(studio_of, monkeypatch, family):
    def twinned(vae, pipeline, options, means, note):
        return Decoder(vae, pipeline, options, replace(means, steady=True, compile=False), note)

    monkeypatch.setattr(model, "Decoder", twinned)
    monkeypatch.setattr(backend, "compile_fx", lambda module, *args, **kwargs: module)  # Inductor would take minutes
    build, request, _, _ = CASES[family]
    engine_harness, _ = studio_of(build, compile="on")
    job = {"prompt": "a red circle", "num_inference_steps": 2, **request}
    quick = engine_harness.start(**job)
    assert np.abs(result(quick) - result(engine_harness.start(**job, quality="exact"))).mean() < 0.5
    assert engine_harness.notes() == []
    assert quick.metrics().compiled
