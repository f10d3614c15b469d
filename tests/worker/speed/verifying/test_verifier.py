"""A job's first calls find a planted fault, only that speed-up is dropped, and nobody pays to find it again."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from farm_worker.speed import backend, fp8, regions
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.verifying import trials
from tests.support import planted, tiny
from tests.support.engine_harness import EngineHarness, lora
from tests.support.planted import outcomes, verdicts

JOB = {"prompt": "red", "num_inference_steps": 4, "width": 32, "height": 32, "num_frames": 5, "format": "latents"}


@pytest.fixture(autouse=True)
def rewritten_but_not_compiled(monkeypatch):
    """Inductor would take minutes."""
    monkeypatch.setattr(backend, "compile_fx", lambda module, *args, **kwargs: module)
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def compile_as(monkeypatch):
    """Replaces the compiler by a function of a block's stock output."""

    def use(alter):
        def compile_block(block, recipe):
            return lambda *args, **kwargs: alter(block._call_impl(*args, **kwargs))

        monkeypatch.setattr(regions, "_compile", compile_block)

    return use


def latents(harness, **job):
    return load_file(harness.start(**JOB | job).file())["latents"].float()


def small_wan():
    """Its widths are multiples of 16, as FP8 needs."""
    pipeline = tiny.wan()
    pipeline.transformer = type(pipeline.transformer).from_config(pipeline.transformer.config, attention_head_dim=16)
    return planted.with_open_gates(pipeline)


@pytest.mark.slow
def test_a_wrong_rewrite_is_dropped_alone_before_it_touches_a_job(harness_of, monkeypatch):
    planted.plant_wrong_rewrite(monkeypatch)
    harness, _ = harness_of(small_wan, compile="on")
    assert relative_l2(latents(harness), latents(harness, quality="exact")) < trials.SINGLE_TOLERANCE
    assert outcomes(harness) == {"compiled": True, "rewrites": False}
    assert harness.takes[0].metrics().compiled


@pytest.mark.slow
def test_an_fp8_layer_with_huge_outliers_costs_only_its_block_its_fp8(harness_of, monkeypatch):
    monkeypatch.setattr(fp8, "FROM_CHANNELS", 16)
    harness, _ = harness_of(lambda: planted.with_an_outlier(small_wan()), compile="on", dtype="bfloat16")
    lossless = harness.model.recipes.resolve("lossless", harness.card.abilities)
    wanted = latents(harness, quality="exact")

    def latents_by(recipe):
        monkeypatch.setattr(harness.model.recipes, "resolve", lambda *arguments: recipe)
        return latents(harness)

    assert relative_l2(latents_by(replace(lossless, fp8_linear=True, verifies=False)), wanted) > trials.FP8_TOLERANCE
    assert 0 < relative_l2(latents_by(replace(lossless, fp8_linear=True)), wanted) < trials.FP8_TOLERANCE
    assert outcomes(harness) == {"compiled": True, "rewrites": True, "fp8_linear": ["blocks.1"]}


def test_only_a_sizes_first_job_verifies_and_it_comes_out_as_later_ones_do(harness_of, compile_as):
    compile_as(lambda output: output * 1.0001)
    harness, _ = harness_of(tiny.wan, compile="on")
    first = latents(harness)
    assert [verdict.phases for verdict in verdicts(harness)] == [["early"], ["early", "late"]]
    assert torch.equal(latents(harness), first)
    latents(harness, prompt="blue", seed=5, quality="fast")
    assert len(verdicts(harness)) == 2
    latents(harness, width=64, height=64)
    assert len(verdicts(harness)) == 4


def test_another_worker_obeys_a_stored_verdict_without_verifying(harness_of, compile_as, tmp_path):
    compile_as(lambda output: -output)
    first, folder = harness_of(tiny.wan, compile="on")
    wanted = latents(first)
    assert outcomes(first)["compiled"] is False

    second = EngineHarness(folder, tmp_path / "second", compile="on")
    second.model.verifier.learn(verdicts(first)[-1:])
    assert torch.equal(latents(second), wanted)
    assert verdicts(second) == []


def test_what_raised_on_one_worker_is_tried_on_the_next(harness_of, compile_as, tmp_path):
    def fill_the_disk(output):
        raise RuntimeError("No space left on device")

    compile_as(fill_the_disk)
    first, folder = harness_of(tiny.wan, compile="on")
    latents(first)

    compile_as(lambda output: output)
    second = EngineHarness(folder, tmp_path / "second", compile="on")
    second.model.verifier.learn(verdicts(first)[-1:])
    latents(second)
    assert outcomes(second) == {"compiled": True, "rewrites": True}


def test_a_fault_that_shows_only_in_late_steps_is_dropped_there(harness_of, compile_as):
    harness, _ = harness_of(tiny.wan, compile="on")
    compile_as(lambda output: -output if harness.takes[0].task.computed >= 4 else output)
    assert torch.equal(latents(harness), latents(harness, quality="exact"))
    assert [verdict.checks[0].kept for verdict in verdicts(harness)] == [True, False]


def test_each_expert_is_verified(harness_of, compile_as):
    compile_as(lambda output: output)
    harness, _ = harness_of(tiny.wan_two_experts, compile="on")
    latents(harness, num_inference_steps=10)
    assert {verdict.part for verdict in verdicts(harness)} == {"transformer", "transformer_2"}


@pytest.mark.parametrize("scale", [1, 1e6, torch.nan])
def test_only_plausible_latents_decide_a_verdict(harness_of, compile_as, scale):
    compile_as(lambda output: output)
    harness, _ = harness_of(tiny.wan, compile="on")
    shape = latents(harness, quality="exact").shape
    harness.start(**JOB, inputs={"latents": {"latents": torch.ones(shape) * scale}}).finish()
    assert bool(verdicts(harness)) == (scale == 1)


def test_a_merged_lora_is_compared_with_the_unmerged_one_once_for_any_scale(harness_of, compile_as, tmp_path):
    compile_as(lambda output: output)
    harness, _ = harness_of(tiny.wan, compile="on")
    path = tiny.lora_file(tmp_path / "style.safetensors", {"transformer": harness.pipeline.transformer})
    plain = latents(harness, quality="exact")
    for scale in (1.0, 0.5):
        wanted = latents(harness, loras=[lora(path, scale)], quality="exact")
        assert relative_l2(latents(harness, loras=[lora(path, scale)]), wanted) < 1e-4
    assert len(verdicts(harness)) == 2
    assert outcomes(harness)["merged_loras"] is True
    assert torch.equal(latents(harness, quality="exact"), plain)
