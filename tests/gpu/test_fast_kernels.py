"""FlashAttention-3 and FP8 run where the quality allows them, and stay close to plain diffusers."""

import json
from functools import partial
from importlib import import_module

import pytest
import torch

from farm_worker.runners.diffusers import checkup
from farm_worker.speed.distance import relative_l2
from tests.support import gpu, tiny

JOB = {
    "prompt": "red",
    "seed": 1,
    "width": 512,
    "height": 512,
    "num_frames": 33,  # 9,216 tokens, which is enough for attention in FP8
    "num_inference_steps": 3,
    "guidance_scale": 1.0,
}
GIB = 2**30
FP8 = torch.float8_e4m3fn
LOSSLESS_TOLERANCE = 0.01
FP8_TOLERANCE = 0.06


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("FlashAttention-3 needs a Hopper GPU")
    return tiny.saved(partial(gpu.wide_wan, layers=2), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def engine(folder, tmp_path_factory):
    with gpu.gpu_engine(folder, tmp_path_factory.mktemp("work"), compile="auto", dtype="bfloat16") as running:
        yield running
        assert running.notes() == []


@pytest.fixture(scope="module")
def wanted(folder):
    return gpu.plain_latents(gpu.load_plain(folder, torch.bfloat16), **JOB)


@pytest.fixture
def flash_dtypes(engine, spy):
    """The engine comes first, so that its own check of the kernel isn't counted."""
    return spy(import_module("fa3_fwd_interface"), "flash_attn_func", lambda query, *rest: query.dtype)


@pytest.fixture
def fp8_products(spy):
    return spy(torch, "_scaled_mm", lambda inputs, weight, *rest: (inputs.dtype, weight.dtype))


def test_the_tolerances_would_show_an_attention_kernel_that_is_wrong(folder, wanted):
    pipeline = gpu.load_plain(folder, torch.bfloat16)
    for block in pipeline.transformer.blocks:
        block.attn1.norm_q.weight.data /= 2
    assert relative_l2(gpu.plain_latents(pipeline, **JOB), wanted) > FP8_TOLERANCE


def test_lossless_uses_flash_attention_3_and_no_fp8(engine, wanted, flash_dtypes, fp8_products):
    assert relative_l2(gpu.latents(engine, **JOB), wanted) < LOSSLESS_TOLERANCE
    assert set(flash_dtypes) == {torch.bfloat16}
    assert fp8_products == []


def test_fast_uses_fp8_for_linear_layers_and_for_attention(engine, wanted, flash_dtypes, fp8_products):
    found = gpu.latents(engine, **JOB, quality="fast", compute_share=1)
    assert relative_l2(found, wanted) < FP8_TOLERANCE
    assert set(flash_dtypes) == {FP8}
    assert set(fp8_products) == {(FP8, FP8)}


def test_exact_uses_neither_even_after_a_fast_job(engine, wanted, flash_dtypes, fp8_products):
    gpu.latents(engine, **JOB, quality="fast", compute_share=1)
    flash_dtypes.clear()
    fp8_products.clear()
    assert torch.equal(gpu.latents(engine, **JOB, quality="exact"), wanted)
    assert flash_dtypes == []
    assert fp8_products == []


def test_another_model_is_parked_to_make_room_for_the_fp8_weights(folder, wanted, fp8_products, tmp_path):
    with (
        gpu.memory_limited_to(12 * GIB),
        gpu.gpu_engine(folder, tmp_path, compile="auto", dtype="bfloat16") as engine,
    ):
        engine.load("other", folder)
        ballast = torch.empty(9 * GIB, dtype=torch.uint8, device=gpu.DEVICE)
        assert relative_l2(gpu.latents(engine, **JOB, quality="fast", compute_share=1), wanted) < FP8_TOLERANCE
        assert fp8_products
        assert gpu.places(engine) == {"model": "device", "other": "host"}
        del ballast


def test_the_checkup_finds_the_gpu_and_its_kernels_fit(folder, capsys):
    checkup.main()
    findings = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert {finding["check"] for finding in findings if finding["ok"]} >= {"GPU 0", "Compiler", "Attention", "FP8"}
    assert any("FlashAttention-3 works" in finding["detail"] for finding in findings)
