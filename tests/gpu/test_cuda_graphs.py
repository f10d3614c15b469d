"""Short denoiser calls are compiled and replayed as CUDA graphs, and still give what plain diffusers does."""

import numpy as np
import pytest
import torch

from farm.models.presets import DEMO_FOLDER
from farm_worker import protocol
from farm_worker.speed.distance import relative_l2
from tests.support import gpu
from tests.support.clips import DEMO_CALL

JOB = DEMO_CALL | {"prompt": "a red circle moving left", "seed": 1}
TOLERANCE = 0.005


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with gpu.gpu_engine(DEMO_FOLDER, tmp_path_factory.mktemp("work"), compile="on") as running:
        yield running
        assert running.notes() == []


@pytest.fixture(scope="module")
def plain():
    return gpu.load_plain(DEMO_FOLDER)


def test_a_graph_is_replayed_with_each_jobs_own_inputs(engine, plain, replays):
    gpu.latents(engine, **JOB)
    graphs = set(replays)
    replays.clear()
    other = JOB | {"prompt": "a blue square moving up", "seed": 2}
    take = engine.start(**other, format="latents")
    assert relative_l2(gpu.latents_of(take), gpu.plain_latents(plain, **other)) < TOLERANCE
    assert take.metrics().compiled
    assert len(replays) == take.task.computed
    assert set(replays) <= graphs


def test_stacked_jobs_share_a_graph_and_each_gets_its_own_result(engine, plain, replays):
    gpu.latents(engine, **JOB)  # a call is timed before any is stacked
    replays.clear()
    jobs = [JOB | {"seed": seed} for seed in range(4)]
    takes = [engine.start(**job, format="latents") for job in jobs]
    for job, take in zip(jobs, takes, strict=True):
        assert relative_l2(gpu.latents_of(take), gpu.plain_latents(plain, **job)) < TOLERANCE
        assert take.task.max_batch == 4
    assert takes[0].task.computed / 2 < len(replays) < 2 * takes[0].task.computed


def test_jobs_that_encode_and_decode_beside_replays_get_their_own_frames(engine, plain):
    jobs = [JOB | {"prompt": f"a blue square {'up ' * seed}", "num_inference_steps": 4 + 3 * seed} for seed in range(5)]
    takes = [engine.start(**job) for job in jobs]
    for job, take in zip(jobs, takes, strict=True):
        assert np.abs(take.frames() - gpu.plain_frames(plain, **job)).mean() < 1


def test_exact_replays_no_graph_and_equals_plain_diffusers(engine, plain, replays):
    gpu.latents(engine, **JOB)
    replays.clear()
    assert torch.equal(gpu.latents(engine, **JOB, quality="exact"), gpu.plain_latents(plain, **JOB))
    assert replays == []


def test_graphs_are_captured_again_after_the_weights_have_moved(engine, plain, replays):
    gpu.latents(engine, **JOB)
    engine.engine.obey(protocol.Sleep())
    in_their_place = [torch.full((2**18,), torch.nan, device=gpu.DEVICE) for _ in range(256)]
    replays.clear()
    assert relative_l2(gpu.latents(engine, **JOB), gpu.plain_latents(plain, **JOB)) < TOLERANCE
    assert replays
    del in_their_place


def test_the_default_path_with_its_compiled_vae_gives_plain_diffusers_frames(engine, plain, replays):
    assert np.abs(engine.render(**JOB) - gpu.plain_frames(plain, **JOB)).mean() < 1
    assert replays


def test_the_self_test_passes_on_a_compiled_model_and_leaves_its_graphs_good(engine, plain, replays):
    gpu.latents(engine, **JOB)
    engine.engine.obey(protocol.SelfTest("model"))
    assert engine.reports[-1] == protocol.SelfTested("model", fault=None)
    replays.clear()
    assert relative_l2(gpu.latents(engine, **JOB), gpu.plain_latents(plain, **JOB)) < TOLERANCE
    assert replays
