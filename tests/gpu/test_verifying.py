"""With the real compiler and kernels, a planted fault costs only its own speed-up, and the job comes out right."""

import numpy as np
import pytest
import torch

from farm.models.presets import DEMO_FOLDER
from farm_worker.speed import fp8, graphs
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.verifying.trials import FP8_TOLERANCE, HALF_TOLERANCE
from tests.support import gpu, planted, tiny
from tests.support.clips import DEMO_CALL
from tests.support.planted import outcomes

CLIP = {"prompt": "red", "seed": 1, "width": 512, "height": 512, "num_frames": 33, "num_inference_steps": 3}
PICTURE = {"prompt": "red", "seed": 1, "width": 64, "height": 64, "num_inference_steps": 4}


def wide_wan():
    return planted.with_open_gates(gpu.wide_wan(layers=2))


def dropped(engine, part="transformer"):
    return {speed_up: outcome for speed_up, outcome in outcomes(engine, part).items() if outcome is not True}


@pytest.fixture
def compiled_afresh():
    """Torch would hand the planted code to other tests, and theirs to this."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def test_a_wrong_rewrite_is_dropped_alone(tmp_path, monkeypatch, compiled_afresh):
    planted.plant_wrong_rewrite(monkeypatch)
    folder = tiny.saved(wide_wan, tmp_path / "model")
    with gpu.gpu_engine(folder, tmp_path / "work", compile="auto", dtype="bfloat16") as engine:
        assert relative_l2(gpu.latents(engine, **CLIP), gpu.latents(engine, **CLIP, quality="exact")) < HALF_TOLERANCE
        assert dropped(engine) == {"rewrites": False}


def test_an_fp8_layer_with_huge_outliers_costs_only_its_block_its_fp8(tmp_path):
    if not fp8.runs_on(torch.device(gpu.DEVICE)):
        pytest.skip("this GPU has no FP8")
    folder = tiny.saved(lambda: planted.with_an_outlier(wide_wan()), tmp_path / "model")
    with gpu.gpu_engine(folder, tmp_path / "work", compile="auto", dtype="bfloat16") as engine:
        found = gpu.latents(engine, **CLIP, quality="fast", compute_share=1)
        assert relative_l2(found, gpu.latents(engine, **CLIP, quality="exact")) < FP8_TOLERANCE
        assert dropped(engine) == {"fp8_linear": ["blocks.1"]}


def test_a_vae_that_overflows_and_stays_finite_decodes_in_its_own_precision(tmp_path):
    folder = tiny.saved(tiny.flux, tmp_path / "model")
    with gpu.gpu_engine(folder, tmp_path / "work") as engine:
        planted.overflow_finitely(engine.pipeline.vae)
        assert np.array_equal(engine.render(**PICTURE), engine.render(**PICTURE, quality="exact"))
        assert dropped(engine, "vae") == {"half_vae": False}


def test_a_graph_that_goes_wrong_is_dropped_at_its_next_check(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "CHECK_EVERY", 0)
    job = DEMO_CALL | {"prompt": "a red circle moving left", "seed": 1}
    with gpu.gpu_engine(DEMO_FOLDER, tmp_path, compile="on") as engine:
        wanted = gpu.latents(engine, **job)
        assert outcomes(engine)["cuda_graphs"] is True
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
        assert torch.equal(gpu.latents(engine, **job), wanted)
        assert dropped(engine) == {"cuda_graphs": False}


def test_qwen_images_graph_is_right_after_its_rotary_table_has_left_the_cache(tmp_path, replays):
    folder = tiny.saved(tiny.qwen_image, tmp_path / "model")
    with gpu.gpu_engine(folder, tmp_path / "work", compile="on") as engine:
        wanted = gpu.latents(engine, **PICTURE)
        rope = engine.pipeline.transformer.pos_embed
        for side in range(1, 200):
            rope([(1, 1, side)], max_txt_seq_len=4, device=torch.device(gpu.DEVICE, 0))
        sizes = [2**power for power in range(7, 16)] * 500
        in_its_place = [torch.full([size], torch.nan, device=gpu.DEVICE) for size in sizes]
        replays.clear()
        assert torch.equal(gpu.latents(engine, **PICTURE), wanted)
        assert replays
        del in_its_place
