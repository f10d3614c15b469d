"""What a journal may and may not be replayed into."""

import hashlib
import json
from typing import NamedTuple

import diffusers
import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from farm.models.presets import DEMO_SOURCE
from farm_worker.engine.render import handoff
from farm_worker.speed import step_schedule
from tests.support import tiny
from tests.support.engine_harness import EngineHarness

JOB = {"prompt": "a red circle moving left", "quality": "exact", "num_inference_steps": 8}


class Finished(NamedTuple):
    frames: np.ndarray
    chunks: list


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The job, rendered from start to end."""
    take = EngineHarness(DEMO_SOURCE, tmp_path_factory.mktemp("whole")).start(**JOB)
    return Finished(take.frames(), take.chunks())


def test_it_survives_a_second_and_third_death(demo, whole):
    journal = []
    for _ in range(3):
        take = demo.start(journal, **JOB)
        demo.run_until(lambda take=take: take.task.computed == 4)
        take.stop()
        journal += take.chunks()
    last = demo.start(journal, **JOB)
    assert np.array_equal(last.frames(), whole.frames)
    assert last.task.replayed == 12
    assert last.task.computed == 4


def test_a_worker_that_rounds_differently_still_resumes(demo, whole):
    def round_like_another_gpu(module, inputs, output):
        output.last_hidden_state = output.last_hidden_state.bfloat16().float()

    demo.pipeline.text_encoder.register_forward_hook(round_like_another_gpu)
    take = demo.start(whole.chunks[:10], **JOB)
    assert np.abs(take.frames().astype(int) - whole.frames).mean() < 0.5
    assert take.task.replayed == 10


@pytest.mark.parametrize("change", [{"seed": 1}, {"prompt": "a blue circle"}, {"guidance_scale": 1.51}])
def test_another_request_replays_nothing(demo, whole, change):
    take = demo.start(whole.chunks, **JOB | change)
    take.finish()
    assert take.task.replayed == 0


def test_replay_ends_where_the_inputs_stop_matching(demo, whole, monkeypatch):
    stock = type(demo.pipeline).prepare_latents
    monkeypatch.setattr(type(demo.pipeline), "prepare_latents", lambda *args: stock(*args).flip(-1))
    take = demo.start(whole.chunks, **JOB)
    take.finish()
    assert take.task.replayed == 0


def test_weights_changed_in_place_are_never_spliced_in(tmp_path):
    folder = tiny.saved(tiny.wan, tmp_path / "model")
    job = JOB | {"width": 16, "height": 16, "num_frames": 5}
    before = EngineHarness(folder, tmp_path / "before").start(**job)
    before.finish()
    path = folder / "transformer/diffusion_pytorch_model.safetensors"
    weights = load_file(path)
    save_file(weights | {"proj_out.bias": torch.nextafter(weights["proj_out.bias"], torch.tensor(9.0))}, path)
    after = EngineHarness(folder, tmp_path / "after").start(before.chunks(), **job)
    after.finish()
    assert after.task.replayed == 0


@pytest.mark.parametrize("damage", ["truncated", "missing"])
def test_a_damaged_journal_costs_time_but_not_the_result(demo, whole, tmp_path, damage):
    chunks = list(whole.chunks)
    sixth = chunks.pop(5)
    if damage == "truncated":
        chunks.append(tmp_path / sixth.name)
        chunks[-1].write_bytes(sixth.read_bytes()[:-100])
    take = demo.start(chunks, **JOB)
    assert np.array_equal(take.frames(), whole.frames)
    assert take.task.replayed == 5


def test_a_store_that_lags_bounds_the_journal_and_never_stalls_the_render(demo, whole, monkeypatch):
    monkeypatch.setattr(handoff, "JOURNAL_LAG_BYTES", 30_000)
    take = demo.start(**JOB)
    assert np.array_equal(take.frames(), whole.frames)
    assert len(take.chunks()) == 3


def test_stored_journals_keep_their_header_and_their_signatures(demo, whole):
    """An upgrade must not change either, or the jobs in progress would start their windows again."""
    libraries = [library.__version__.partition("+")[0] for library in (torch, diffusers, transformers)]
    arguments = {name: JOB[name] for name in ("prompt", "num_inference_steps")}
    arguments |= {"guidance_scale": 1.5, "width": 128, "height": 128, "num_frames": 17}
    arguments |= {"output_type": "pt"}
    identity = [demo.card.revision, libraries, [], 0, arguments, 0, "cpu", None]
    with safe_open(whole.chunks[0], "pt") as chunk:
        metadata = chunk.metadata()
    assert metadata["header"] == hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    assert json.loads(metadata["index"])[0][0] == "transformer [[1, 8, 5, 8, 8], [1, 80], [1, 512, 48]]"


def test_a_job_that_skips_steps_is_never_given_another_steps_answer(demo, monkeypatch):
    job = JOB | {"quality": "fast", "num_inference_steps": 40, "guidance_scale": 1, "compute_share": 0.2}
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(step_schedule, "_plan", lambda steps, count: [0, 1, 2, 10, 20, 30, 35, 39])
        first = demo.start(**job)
        first.finish()
    monkeypatch.setattr(step_schedule, "_plan", lambda steps, count: [0, 1, 3, 10, 20, 30, 35, 39])
    resumed = demo.start(first.chunks(), **job)
    resumed.finish()
    assert resumed.task.replayed == 2
