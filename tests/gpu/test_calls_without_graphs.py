"""A call that can't be captured as a CUDA graph runs without one, and calls of other sizes keep theirs."""

import pytest
import torch

from farm.models.presets import DEMO_FOLDER
from farm_worker.speed.distance import relative_l2
from tests.support import gpu
from tests.support.clips import DEMO_CALL

JOB = DEMO_CALL | {"prompt": "a red circle moving left", "seed": 1}
SHORTER_JOB = JOB | {"num_frames": 9}


def read_a_value_back(layer, inputs):
    inputs[0].sum().item()


def break_any_capture(layer, inputs):
    if torch.cuda.is_current_stream_capturing():
        inputs[0].sum().item()


def can_give_memory_back():
    torch.empty(2**30, dtype=torch.uint8, device=gpu.DEVICE)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() <= reserved - 2**30


@pytest.mark.parametrize("obstacle", [read_a_value_back, break_any_capture])
def test_a_call_that_cannot_be_captured_costs_only_its_own_graph(tmp_path, replays, obstacle):
    plain = gpu.load_plain(DEMO_FOLDER)
    wanted = gpu.plain_latents(plain, **JOB)
    wanted_shorter = gpu.plain_latents(plain, **SHORTER_JOB)
    with gpu.gpu_engine(DEMO_FOLDER, tmp_path, compile="on", min_frames=9) as engine:
        with engine.pipeline.transformer.proj_out.register_forward_pre_hook(obstacle):
            assert relative_l2(gpu.latents(engine, **JOB), wanted) < 0.005
        assert replays == []
        assert any("No CUDA graphs" in note for note in engine.notes())
        # A capture takes over the GPU's generator and its allocator.
        assert torch.randn(1, device=gpu.DEVICE).isfinite().all()
        assert can_give_memory_back()

        assert relative_l2(gpu.latents(engine, **SHORTER_JOB), wanted_shorter) < 0.005
        assert replays
