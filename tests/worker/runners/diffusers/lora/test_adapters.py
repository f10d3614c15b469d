"""A LoRA acts on the job that names it as it would in plain diffusers, and on nothing else."""

import json

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file, save_file

from farm.spec.errors import InvalidRequest
from farm_worker.runners.diffusers.load import modules
from farm_worker.runners.diffusers.lora import adapters
from tests.support import tiny
from tests.support.engine_harness import lora

pytestmark = pytest.mark.slow

JOB = {"prompt": "a red circle", "num_inference_steps": 4, "width": 32, "height": 32}
VIDEO = JOB | {"num_frames": 5}


def plain(folder, files, **call):
    pipeline = DiffusionPipeline.from_pretrained(folder)
    for file in files:
        second = {"load_into_transformer_2": True} if file.expert == "low" else {}
        pipeline.load_lora_weights(str(file.path), adapter_name=file.name, **second)
    if files and not files[0].expert:
        pipeline.set_adapters([file.name for file in files], [file.scale for file in files])
    result = pipeline(**call, generator=torch.Generator().manual_seed(0), output_type="pil")
    return np.stack(result.frames[0] if "frames" in result else result.images).astype(int)


def weights(harness):
    parts = modules(harness.pipeline)
    return {(part, key): value.clone() for part in parts for key, value in parts[part].state_dict().items()}


def lora_for(harness, path, *names, **more):
    pipeline = harness.pipeline
    return tiny.lora_file(path, {name: getattr(pipeline, name) for name in names}, **more)


@pytest.mark.parametrize(("build", "denoiser"), [(tiny.stable_diffusion, "unet"), (tiny.flux, "transformer")])
def test_interleaved_jobs_each_equal_their_plain_result_and_leave_nothing(harness_of, tmp_path, build, denoiser):
    harness, folder = harness_of(build)
    a = lora(lora_for(harness, tmp_path / "a.safetensors", denoiser, "text_encoder"), 0.8)
    b = lora(lora_for(harness, tmp_path / "b.safetensors", denoiser, seed=1, rank=2), -1.5)
    before = weights(harness)
    sets = [[a], [b], [], [a, b]]
    takes = []
    for priority, files in enumerate(sets):  # each breaks into the one before
        takes.append(harness.start(**JOB, loras=files, quality="exact", priority=priority))
        harness.run_until(lambda: takes[-1].task.computed == 2)
    assert [take.task.computed for take in takes] == [2] * 4
    wanted = [plain(folder, files, **JOB) for files in sets]
    assert len({frames.tobytes() for frames in wanted}) == 4
    for take, frames in zip(takes, wanted, strict=True):
        assert np.array_equal(take.frames(), frames)
    harness.render(**JOB)
    after = weights(harness)
    assert after.keys() == before.keys()
    assert all(torch.equal(before[key], after[key]) for key in before)


def test_each_expert_gets_its_own_file(harness_of, tmp_path):
    harness, folder = harness_of(tiny.wan_two_experts)
    assert harness.card.loras == "experts"
    high, low = (
        lora(lora_for(harness, tmp_path / f"{expert}.safetensors", "transformer", seed=seed), expert=expert)
        for seed, expert in enumerate(["high", "low"])
    )
    sets = [[high, low], [high], [low], []]
    wanted = [plain(folder, files, **VIDEO) for files in sets]
    assert len({frames.tobytes() for frames in wanted}) == 4
    for files, frames in zip(sets, wanted, strict=True):
        assert np.array_equal(harness.render(**VIDEO, loras=files, quality="exact"), frames)


@pytest.mark.parametrize("other", [tiny.wan, tiny.sd3, tiny.stable_diffusion])
def test_one_for_another_model_fails_its_job_alone(harness_of, tmp_path, other):
    harness, folder = harness_of(tiny.flux)
    parts = {name: part for name, part in other().components.items() if name in ("transformer", "unet")}
    wrong = harness.start(**JOB, loras=[lora(tiny.lora_file(tmp_path / "wrong.safetensors", parts))])
    bystander = harness.start(**JOB, quality="exact")
    error = wrong.finish()
    assert isinstance(error, InvalidRequest)
    assert error.message.startswith("loras: wrong")
    assert np.array_equal(bystander.frames(), plain(folder, [], **JOB))


def test_what_a_pipeline_or_a_denoiser_saved_keeps_its_alpha(harness_of, tmp_path):
    harness, folder = harness_of(tiny.flux)
    bare = lora(lora_for(harness, tmp_path / "bare.safetensors", "transformer"))
    config = {
        "transformer.r": 4,
        "transformer.lora_alpha": 1,
        "transformer.target_modules": ["to_q", "to_v"],
    }
    layers = load_file(bare.path)
    weak = tmp_path / "weak.safetensors"
    save_file(layers, weak, {"lora_adapter_metadata": json.dumps(config)})
    wanted = plain(folder, [lora(weak)], **JOB)
    assert not np.array_equal(wanted, plain(folder, [bare], **JOB))
    assert np.array_equal(harness.render(**JOB, loras=[lora(weak)], quality="exact"), wanted)

    stock = DiffusionPipeline.from_pretrained(folder)
    stock.load_lora_weights(str(weak), adapter_name="weak")
    stock.transformer.save_lora_adapter(tmp_path, "weak", weight_name="own.safetensors")
    assert np.array_equal(harness.render(**JOB, loras=[lora(tmp_path / "own.safetensors")], quality="exact"), wanted)


def test_the_least_recently_used_is_read_again_but_a_pinned_one_never(harness_of, tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "KEPT", 1)
    harness, _ = harness_of(tiny.flux)
    pinned, old, new = (
        lora(lora_for(harness, tmp_path / f"{seed}.safetensors", "transformer", seed=seed), pinned=not seed)
        for seed in range(3)
    )
    first = [harness.render(**JOB, loras=[file]) for file in (pinned, old, new)]
    for file in (pinned, old, new):
        file.path.unlink()
    assert np.array_equal(harness.render(**JOB, loras=[new]), first[2])
    assert np.array_equal(harness.render(**JOB, loras=[pinned]), first[0])
    assert isinstance(harness.start(**JOB, loras=[old]).finish(), FileNotFoundError)


@tiny.needs_compiler
def test_ten_sizes_five_loras_and_a_reload_compile_once(harness_of, tmp_path):
    from torch._dynamo.utils import counters

    harness, folder = harness_of(tiny.wan, compile="on")
    before = weights(harness)
    assert np.abs(harness.render(**VIDEO) - plain(folder, [], **VIDEO)).max() <= 1
    graphs = counters["stats"]["unique_graphs"]
    for side in range(48, 208, 16):
        harness.render(**VIDEO | {"width": side, "height": 32 + side % 32, "num_inference_steps": 1})
    for rank in range(1, 6):
        layers = ("to_q", "to_k", "to_v", "proj", "net.2")[:rank]
        files = [
            lora(
                lora_for(harness, tmp_path / f"{rank}.safetensors", "transformer", rank=rank, layers=layers),
                1 / rank,
            ),
        ]
        take = harness.start(**VIDEO, loras=files)
        assert np.abs(take.frames() - plain(folder, files, **VIDEO)).max() <= 1
        assert take.metrics().compiled
    assert np.array_equal(harness.render(**VIDEO, quality="exact"), plain(folder, [], **VIDEO))
    assert all(torch.equal(before[key], value) for key, value in weights(harness).items())

    newer = tiny.saved(tiny.wan, tmp_path / "newer", seed=1)
    harness.load("model", newer, version=2)
    assert np.abs(harness.render(**VIDEO) - plain(newer, [], **VIDEO)).max() <= 1
    assert counters["stats"]["unique_graphs"] == graphs
    assert not harness.notes()
