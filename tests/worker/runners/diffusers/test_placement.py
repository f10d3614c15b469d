"""Which models are streamed, and that streaming changes no result. The CPU plays the device."""

from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import psutil
import pytest
import torch

from farm.spec.card import Options
from farm_worker import protocol
from farm_worker.runners.diffusers import placement
from farm_worker.speed import fp8, uploader
from tests.support import clips, tiny
from tests.support.engine_harness import lora

GIB = 2**30
JOB = {"prompt": "red", "seed": 0, "width": 32, "height": 32, "num_frames": 5, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def wan_14b():
    """With no memory behind its 26.6 GiB."""
    with torch.device("meta"):
        return diffusers.WanTransformer3DModel().bfloat16()


@pytest.fixture
def streamed(monkeypatch):
    """Streams every model that is loaded, down to its smallest layers."""
    monkeypatch.setattr(placement, "choose_offload", lambda *arguments: "group")
    monkeypatch.setattr(placement, "LARGE_LAYER_BYTES", 0)


@pytest.mark.parametrize(
    ("experts", "card_gib", "options", "offload"),
    [
        (1, 79, {}, "none"),
        (1, 23, {}, "group"),
        (2, 79, {}, "group"),
        (2, 79, {"fp8": False}, "none"),
        (2, 139, {}, "none"),
        (1, 79, {"offload": "sequential"}, "sequential"),
    ],
)
def test_a_model_is_streamed_unless_it_fits_with_its_fp8_copies(
    monkeypatch, wan_14b, experts, card_gib, options, offload
):
    monkeypatch.setattr(placement, "capacity_bytes", lambda device: card_gib * GIB)
    monkeypatch.setattr(fp8, "runs_on", lambda device: True)
    pipeline = SimpleNamespace(components=dict.fromkeys(["transformer", "transformer_2"][:experts], wan_14b))
    assert placement.choose_offload(pipeline, Options(**options), torch.device("cuda")) == offload


def mapped_file_of(weight):
    for mapping in psutil.Process().memory_maps(grouped=False):
        start, end = (int(address, 16) for address in mapping.addr.split("-"))
        if start <= weight.data_ptr() < end:
            return Path(mapping.path)
    return None


@pytest.mark.slow
def test_streamed_weights_stay_a_map_of_their_file_and_pass_through_a_fixed_amount_of_ram(
    streamed, harness_of, monkeypatch
):
    monkeypatch.setattr(uploader, "BUFFER_BYTES", 256)
    through = uploader.Uploader(torch.device("cpu"))
    monkeypatch.setattr("farm_worker.speed.streaming.uploader_for", lambda device: through)
    harness, folder = harness_of(tiny.wan_two_experts, offload="group")
    assert np.array_equal(harness.render(**JOB, quality="exact"), clips.plain(folder, **JOB))
    assert sum(buffer.memory.nbytes for buffer in through._buffers) == 256 * uploader.BUFFERS
    for name, denoiser in harness.model.runner.denoisers.items():
        assert mapped_file_of(denoiser.blocks[0].attn1.to_q.weight).parent == folder / name


@pytest.mark.slow
def test_loras_come_and_go_on_a_streamed_model_as_on_a_whole_one(harness_of, request, tmp_path):
    harness, folder = harness_of(tiny.wan)
    file = lora(tiny.lora_file(tmp_path / "style.safetensors", {"transformer": harness.pipeline.transformer}))
    jobs = [JOB | {"quality": "exact", "loras": loras} for loras in ([], [file])]
    wanted = [harness.render(**job) for job in jobs]
    assert not np.array_equal(*wanted)

    request.getfixturevalue("streamed")
    harness.load("model", folder, version=2)
    for _ in range(2):
        for job, frames in zip(jobs, wanted, strict=True):
            assert np.array_equal(harness.render(**job), frames)
        harness.engine.obey(protocol.Sleep())
