"""Offloading, parking and eviction free the GPU's memory, and change no result."""

from functools import partial

import numpy as np
import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d

from farm.spec.memory_mode import MemoryMode
from farm_worker import protocol
from farm_worker.runners.diffusers import placement
from farm_worker.speed import fp8, uploader
from farm_worker.speed.distance import relative_l2
from tests.support import gpu, tiny
from tests.support.engine_harness import lora

JOB = {"prompt": "red", "seed": 1, "width": 64, "height": 64, "num_frames": 5, "num_inference_steps": 4}
EXACT = JOB | {"quality": "exact"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.saved(partial(gpu.wide_wan, layers=12), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def weights_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("transformer/*.safetensors"))


@pytest.fixture(scope="module")
def wanted(folder):
    return gpu.plain_frames(gpu.load_plain(folder), **JOB)


@pytest.fixture
def held(wanted, weights_bytes):
    """Gives the memory that the test has allocated, now or at its peak, in copies of the denoiser's weights."""
    before = gpu.allocated_bytes()

    def copies(*, peak=False):
        allocated = torch.cuda.max_memory_allocated() if peak else gpu.allocated_bytes()
        return (allocated - before) / weights_bytes

    return copies


@pytest.fixture
def held_in_decoding(spy, held):
    return spy(WanDecoder3d, "forward", lambda *arguments: held())


@pytest.mark.parametrize(
    ("offload", "is_whole_in_denoising", "is_whole_in_decoding"),
    [("none", True, True), ("model", True, False), ("group", False, False), ("sequential", False, False)],
)
def test_each_kind_of_offloading_keeps_weights_off_the_gpu(
    folder, wanted, held, held_in_decoding, tmp_path, offload, is_whole_in_denoising, is_whole_in_decoding
):
    with gpu.gpu_engine(folder, tmp_path, offload=offload) as engine:
        torch.cuda.reset_peak_memory_stats()
        assert np.array_equal(engine.render(**EXACT), wanted)
        assert (held(peak=True) > 0.5) == is_whole_in_denoising
        assert (held_in_decoding[-1] > 0.5) == is_whole_in_decoding
        assert np.abs(engine.render(**JOB) - wanted).mean() < 1


def test_a_model_that_is_larger_than_the_gpu_streams_in_by_itself(folder, wanted, weights_bytes, tmp_path):
    with gpu.memory_limited_to(0.7 * weights_bytes), gpu.gpu_engine(folder, tmp_path) as engine:
        assert np.array_equal(engine.render(**EXACT), wanted)
        assert any("layer by layer" in note for note in engine.notes())


def test_streaming_pins_only_its_buffers(folder, weights_bytes, tmp_path):
    def pinned_bytes():
        return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)

    before = pinned_bytes()
    with gpu.gpu_engine(folder, tmp_path, offload="group") as engine:
        engine.render(**EXACT)
        assert not any(weight.is_pinned() for weight in engine.pipeline.transformer.parameters())
        assert pinned_bytes() - before < 1.1 * uploader.BUFFERS * uploader.BUFFER_BYTES < weights_bytes


def test_a_streamed_model_gives_the_results_of_a_whole_one_in_any_order_of_qualities_and_loras(
    folder, held, spy, monkeypatch, tmp_path
):
    settings = {"dtype": "bfloat16", "compile": "on"}
    fast = JOB | {"quality": "fast"}
    with gpu.gpu_engine(folder, tmp_path / "whole", **settings) as engine:
        file = lora(tiny.lora_file(tmp_path / "style.safetensors", {"transformer": engine.pipeline.transformer}))
        with_lora = EXACT | {"loras": [file]}
        jobs = [fast, EXACT, with_lora, JOB, fast]
        wanted = [gpu.latents(engine, **job) for job in jobs]
    del engine

    products = spy(torch, "_scaled_mm", lambda *arguments: None)
    monkeypatch.setattr(placement, "capacity_bytes", lambda device: 0)
    with gpu.gpu_engine(folder, tmp_path / "streamed", **settings) as engine:
        held_after = []
        for job, latents in zip(jobs, wanted, strict=True):
            tolerance = 0 if job.get("quality") == "exact" else 0.02
            assert relative_l2(gpu.latents(engine, **job), latents) <= tolerance
            held_after.append(held())
        if fp8.runs_on(torch.device("cuda")):
            assert products
            assert held_after[-1] < held_after[-2] - 0.1, "FP8 should have replaced the 16-bit weights"
        lora_latents = wanted[jobs.index(with_lora)]
        found = gpu.latents(engine, **fast, loras=[file])
        assert relative_l2(found, lora_latents) < 0.5 * relative_l2(wanted[0], lora_latents)


def test_a_job_that_ran_out_of_memory_offloads_for_itself_alone(folder, wanted, held_in_decoding, tmp_path):
    with gpu.gpu_engine(folder, tmp_path) as engine:
        assert np.array_equal(engine.render(**EXACT, memory_mode=MemoryMode.OFFLOADED), wanted)
        assert held_in_decoding[-1] < 0.5
        assert np.array_equal(engine.render(**EXACT), wanted)
        assert held_in_decoding[-1] > 0.9


def test_sleep_and_unloading_free_the_gpu(folder, wanted, held, tmp_path):
    with gpu.gpu_engine(folder, tmp_path) as engine:
        engine.render(**JOB)
        assert held() > 0.9
        engine.engine.obey(protocol.Sleep())
        assert gpu.places(engine) == {"model": "host"}
        assert held() < 0.1
        assert np.array_equal(engine.render(**EXACT), wanted)
        assert gpu.places(engine) == {"model": "device"}
        engine.engine.obey(protocol.Unload("model"))
        assert held() < 0.2


def test_models_that_fit_together_both_stay(folder, held, tmp_path):
    with gpu.gpu_engine(folder, tmp_path) as engine:
        engine.load("other", folder)
        assert gpu.places(engine) == {"model": "device", "other": "device"}
        assert held() > 1.9


def test_a_model_is_evicted_in_the_middle_of_a_job_which_then_ends_the_same(
    folder, wanted, weights_bytes, held, tmp_path
):
    with gpu.memory_limited_to(1.9 * weights_bytes), gpu.gpu_engine(folder, tmp_path) as engine:
        take = engine.start(**EXACT)
        engine.run_until(lambda: take.task.computed == 3)
        engine.load("other", folder)
        assert gpu.places(engine) == {"model": "host", "other": "device"}
        assert held() < 1.5
        assert np.array_equal(take.frames(), wanted)
        assert gpu.places(engine) == {"model": "device", "other": "host"}
        assert np.array_equal(engine.render(**EXACT, model="other"), wanted)


def test_other_models_make_way_for_a_job_that_ran_out_of_memory_and_then_come_back(folder, wanted, held, tmp_path):
    with gpu.gpu_engine(folder, tmp_path) as engine:
        engine.load("other", folder)
        take = engine.start(**EXACT, memory_mode=MemoryMode.ALONE)
        engine.run_until(lambda: take.task.computed == 3)
        assert gpu.places(engine) == {"model": "device", "other": "host"}
        assert held() < 1.5
        assert np.array_equal(take.frames(), wanted)
        assert gpu.places(engine) == {"model": "device", "other": "device"}
        assert np.array_equal(engine.render(**EXACT, model="other"), wanted)
