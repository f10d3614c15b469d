"""The Triton kernels compute what the plain reference does, and `fast` jobs use them."""

from functools import partial

import pytest
import torch

from farm_worker.speed import attention as dense_attention
from farm_worker.speed import fp8
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.sparse import attention, check, scope, support
from farm_worker.speed.sparse.layout import Grid
from tests.support import gpu, tiny
from tests.support.video_heads import errors_by_head, exact_attention, video_heads

DEVICE = torch.device("cuda", 0)
GRID = Grid(9, 30, 52)
JOB = {
    "prompt": "red",
    "seed": 1,
    "width": 640,
    "height": 640,
    "num_frames": 33,  # 14,400 tokens
    "num_inference_steps": 8,
    "guidance_scale": 1.0,
    "quality": "fast",
    "compute_share": 0.75,
}


@pytest.fixture(autouse=True)
def needs_a_gpu_that_it_runs_on():
    if not support.runs_on(DEVICE):
        pytest.skip("sparse attention needs Triton, and Ampere or later")


def skip_without_fp8():
    if not fp8.runs_on(DEVICE):
        pytest.skip("this GPU has no FP8")


@pytest.mark.parametrize(
    ("dtype", "channels", "tolerance"),
    [(fp8.FP8, 128, 0.04), (fp8.FP8, 64, 0.04), (torch.bfloat16, 128, 0.005), (torch.float16, 64, 0.001)],
)
def test_the_kernels_agree_with_the_reference(dtype, channels, tolerance):
    if dtype == fp8.FP8:
        skip_without_fp8()
    heads = support.trial_heads(DEVICE, dtype, channels)
    assert support.distance_from_reference(heads, support.TRIAL_GRID) < tolerance


@pytest.mark.parametrize("in_fp8", [False, True])
def test_they_agree_with_it_without_the_copy_engine_as_on_ampere_and_ada(in_fp8, monkeypatch):
    if in_fp8:
        skip_without_fp8()
    monkeypatch.setattr("farm_worker.speed.sparse.triton_blocks.has_copy_engine", lambda device: False)
    heads = support.trial_heads(DEVICE, fp8.FP8 if in_fp8 else torch.bfloat16, 128)
    assert support.distance_from_reference(heads, support.TRIAL_GRID) < support.TOLERANCE


@pytest.mark.parametrize("kernel", [None, *dense_attention.KERNELS])
@pytest.mark.parametrize("attend", [attention.attend, attention.attend_in_fp8])
def test_local_heads_run_sparse_beside_dense_ones_and_padding(attend, kernel):
    if attend is attention.attend_in_fp8:
        skip_without_fp8()
    if kernel and not dense_attention.KERNELS[kernel].runs_on(DEVICE):
        pytest.skip(f"{kernel} doesn't run on this GPU")
    rows = [video_heads(GRID, reaches, channels=128) for reaches in ([(3, 4, 4), None], [None, (20, 5, 5)])]
    video = torch.cat([torch.stack(row) for row in rows], dim=1)
    text = torch.randn(3, 2, 200, 2, 128, generator=torch.Generator().manual_seed(0))
    query, key, value = torch.cat([video, text], dim=2).to(DEVICE, torch.bfloat16)
    key_counts = torch.tensor([GRID.tokens + 200, GRID.tokens + 30], dtype=torch.int32, device=DEVICE)
    run = partial(attend, query, key, value, scale=128**-0.5, kernel=kernel, key_counts=key_counts)

    with scope.sparse_over(GRID) as tally:
        found = run()
        assert torch.equal(run(), found)
    assert errors_by_head(found, exact_attention(query, key, value, key_counts)).max() < check.BOUND
    assert 0.5 < tally.density.value < 0.7
    assert relative_l2(found[0, :, 1], run()[0, :, 1]) < 0.005


def test_a_fast_job_reports_its_checks_and_resumes_to_the_same_file(tmp_path, monkeypatch, replays):
    monkeypatch.setattr(check, "BOUND", 10)  # random weights pass no real one
    folder = tiny.saved(partial(gpu.wide_wan, layers=2), tmp_path / "model")
    with gpu.gpu_engine(folder, tmp_path / "work", compile="auto", dtype="bfloat16") as engine:
        take = engine.start(**JOB, format="latents")
        whole = gpu.latents_of(take)
        assert take.metrics().approximation.attention_density == pytest.approx(check.DENSITIES[0], abs=0.01)
        assert take.metrics().approximation.cache_error > 0
        assert take.task.approximation.attention.density.count == 4 * 2 * 8  # computed steps after two, layers, heads

        resumed = engine.start(take.chunks()[:3], **JOB, format="latents")
        assert torch.equal(gpu.latents_of(resumed), whole)
        assert resumed.task.replayed == 3
        assert engine.notes() == []

        assert torch.equal(gpu.latents(engine, **JOB), whole)
        assert replays == []  # its dense calls aren't worth capturing
