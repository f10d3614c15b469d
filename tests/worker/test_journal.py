"""What a journal may and may not be replayed into."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from farm_worker.engine.render import handoff
from tests.support import tiny
from tests.support.engine_harness import EngineHarness

JOB = {"prompt": "a red circle moving left", "quality": "exact", "num_inference_steps": 8}


@pytest.fixture
def whole(demo):
    take = demo.start(**JOB)
    return take.frames(), take.chunks()


def test_it_survives_a_second_and_third_death(demo, whole):
    journal = []
    for _ in range(3):
        take = demo.start(journal, **JOB)
        demo.run_until(lambda take=take: take.task.computed == 4)
        take.stop()
        journal += take.chunks()
    last = demo.start(journal, **JOB)
    assert np.array_equal(last.frames(), whole[0])
    assert (last.task.replayed, last.task.computed) == (12, 4)


def test_a_worker_that_rounds_differently_still_resumes(demo, whole):
    def round_like_another_gpu(module, inputs, output):
        output.last_hidden_state = output.last_hidden_state.bfloat16().float()

    demo.resident.variants[0].pipeline.text_encoder.register_forward_hook(round_like_another_gpu)
    demo.resident.model.prompts.clear()
    take = demo.start(whole[1][:10], **JOB)
    assert np.abs(take.frames().astype(int) - whole[0]).mean() < 0.5
    assert take.task.replayed == 10


@pytest.mark.parametrize("change", [{"seed": 1}, {"prompt": "a blue circle"}, {"guidance_scale": 1.51}])
def test_another_request_replays_nothing(demo, whole, change):
    take = demo.start(whole[1], **JOB | change)
    take.finish()
    assert take.task.replayed == 0


def test_replay_ends_where_the_inputs_stop_matching(demo, whole, monkeypatch):
    stock = type(demo.resident.variants[0].pipeline).prepare_latents
    monkeypatch.setattr(
        type(demo.resident.variants[0].pipeline), "prepare_latents", lambda *args: stock(*args).flip(-1)
    )
    take = demo.start(whole[1], **JOB)
    take.finish()
    assert take.task.replayed == 0


def test_weights_changed_in_place_are_never_spliced_in(tmp_path):
    folder = tiny.saved(tiny.wan, tmp_path / "model")
    job = JOB | {"width": 16, "height": 16, "num_frames": 5}
    before = EngineHarness(folder, tmp_path / "before").start(**job)
    before.finish()
    weights = load_file(path := folder / "transformer/diffusion_pytorch_model.safetensors")
    save_file(weights | {"proj_out.bias": torch.nextafter(weights["proj_out.bias"], torch.tensor(9.0))}, path)
    after = EngineHarness(folder, tmp_path / "after").start(before.chunks(), **job)
    after.finish()
    assert after.task.replayed == 0


@pytest.mark.parametrize("damage", ["truncated", "missing"])
def test_a_damaged_journal_costs_time_but_not_the_result(demo, whole, damage):
    frames, chunks = whole
    chunks[5].write_bytes(chunks[5].read_bytes()[:-100])
    take = demo.start(chunks if damage == "truncated" else chunks[:5] + chunks[6:], **JOB)
    assert np.array_equal(take.frames(), frames)
    assert take.task.replayed == 5


def test_a_store_that_lags_bounds_the_journal_and_never_stalls_the_render(demo, whole, monkeypatch):
    monkeypatch.setattr(handoff, "JOURNAL_LAG_BYTES", 30_000)
    take = demo.start(**JOB)
    assert np.array_equal(take.frames(), whole[0])
    assert len(take.chunks()) == 3
