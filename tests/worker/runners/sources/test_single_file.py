"""Checkpoints as people have them, pairs of experts and bound LoRAs, from their sources to their frames."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import save_file

from farm.spec.errors import FarmError
from farm_worker.blame import is_lasting
from farm_worker.runners.sources import single_file
from tests.support import tiny
from tests.support.checkpoints import write_fp8, write_gguf
from tests.support.engine_harness import EngineHarness, lora
from tests.support.fetching import failure, fetched
from tests.support.lora_layouts import Trainer, comfy
from tests.support.tiny import original

JOB = {"prompt": "red", "num_inference_steps": 4, "width": 32, "height": 32, "num_frames": 5}
EXPERTS = {"high": "transformer", "low": "transformer_2"}


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return tiny.saved(tiny.wan_two_experts, tmp_path_factory.mktemp("experts"))


def checkpoints_of(folder):
    pipeline = DiffusionPipeline.from_pretrained(folder)
    return {
        expert: original.renamed(pipeline.components[name].state_dict(), original.WAN)
        for expert, name in EXPERTS.items()
    }


def plain(folder, checkpoints):
    pipeline = DiffusionPipeline.from_pretrained(folder)
    for expert, checkpoint in checkpoints.items():
        pipeline.components[EXPERTS[expert]].load_state_dict(convert_wan_transformer_to_diffusers(dict(checkpoint)))
    result = pipeline(**JOB, generator=torch.Generator().manual_seed(0), output_type="pil")
    return np.stack(result.frames[0]).astype(int)


def train(checkpoint, path, scale, seed):
    trainer = Trainer(checkpoint, scale, seed)
    trainer.lora("blocks.0.self_attn.v")
    trainer.diff("head.modulation")
    save_file({comfy(name): tensor for name, tensor in trainer.tensors.items()}, path)
    return trainer.merged


@pytest.mark.slow
def test_a_pair_from_the_hub_with_loras_bound_and_on_top_stays_on_its_commits(hub, experts, tmp_path):
    for name in ("quantized", "distilled"):
        (tmp_path / name).mkdir()
    checkpoints = checkpoints_of(experts)
    values = {
        "high": write_gguf(tmp_path / "quantized/high.gguf", checkpoints["high"]),
        "low": write_fp8(tmp_path / "quantized/low.safetensors", checkpoints["low"]),
    }
    bound = {
        expert: train(values[expert], tmp_path / f"distilled/{expert}.safetensors", 0.5, seed)
        for seed, expert in enumerate(EXPERTS)
    }
    styled = bound | {"low": train(bound["low"], tmp_path / "style.safetensors", 1, seed=2)}
    weights_commit = hub.push("owner/quantized", tmp_path / "quantized")
    loras_commit = hub.push("owner/distilled", tmp_path / "distilled")
    options = {
        "config": str(experts),
        "low_noise": "owner/quantized/low.safetensors",
        "loras": [{"source": f"owner/distilled/{each}.safetensors", "expert": each, "scale": 0.5} for each in EXPERTS],
    }

    engine = EngineHarness("owner/quantized/high.gguf", tmp_path / "work", **options)
    wanted = [plain(experts, checkpoints) for checkpoints in (values, bound, styled)]
    assert np.abs(wanted[0] - wanted[1]).max() > 4
    assert np.abs(wanted[1] - wanted[2]).max() > 4
    assert (
        np.abs(engine.render(**JOB, loras=[lora(tmp_path / "style.safetensors", expert="low")]) - wanted[2]).max() <= 1
    )
    assert np.abs(engine.render(**JOB) - wanted[1]).max() <= 1

    revision = engine.card.revision
    assert revision.split("+") == [weights_commit, weights_commit, loras_commit, loras_commit]
    train(values["high"], tmp_path / "distilled/high.safetensors", 0.5, seed=9)
    hub.push("owner/distilled", tmp_path / "distilled")
    assert fetched("owner/quantized/high.gguf", **options).revision != revision
    assert fetched("owner/quantized/high.gguf", loaded_at=revision, **options).revision == revision


def test_a_folder_takes_a_bound_lora_whose_contents_are_in_its_revision(experts, tmp_path):
    file = tmp_path / "four_steps.safetensors"
    options = {"loras": [{"source": str(file), "expert": "high"}]}
    assert not is_lasting(failure(experts, **options))
    merged = train(checkpoints_of(experts)["high"], file, 1, seed=0)
    engine = EngineHarness(experts, tmp_path / "work", **options)
    assert np.abs(engine.render(**JOB) - plain(experts, {"high": merged})).max() <= 1
    train(merged, file, 1, seed=1)
    assert fetched(experts, **options).revision != engine.card.revision
    with pytest.raises(FarmError, match="two experts"):
        engine.load("other", experts, loras=[{"source": str(file)}])


def test_a_gguf_file_that_is_cut_short_may_mend(experts, tmp_path):
    file = tmp_path / "high.gguf"
    write_gguf(file, {"blocks.0.self_attn.q.weight": torch.ones(32, 32)})
    whole = file.read_bytes()
    for length in (0, 3, 30, len(whole) - 40):
        file.write_bytes(whole[:length])
        error = failure(file, config=str(experts))
        assert "cut short" in error.message
        assert not is_lasting(error)


@pytest.mark.parametrize(
    ("channels", "is_pair", "config"),
    [((5120, 16), True, "T2V-A14B"), ((5120, 36), True, "I2V-A14B"), ((3072, 48), False, "TI2V-5B")],
)
def test_wan_2_2_is_told_by_its_shapes(channels, is_pair, config):
    shapes = {"patch_embedding.weight": (*channels, 1, 2, 2)}
    assert single_file.guess_config(Path("a.gguf"), shapes, is_pair=is_pair) == f"Wan-AI/Wan2.2-{config}-Diffusers"


def test_one_expert_is_not_taken_for_a_whole_model():
    with pytest.raises(FarmError, match="low_noise"):
        single_file.guess_config(Path("T2V-HighNoise-Q8_0.gguf"), {"patch_embedding.weight": (5120, 16)}, is_pair=False)


def refusal(source, tmp_path, **options):
    with pytest.raises(FarmError) as raised:
        EngineHarness(source, tmp_path / "work", **options)
    assert is_lasting(raised.value)
    assert len(raised.value.message) < 400
    return raised.value.message


@pytest.mark.slow
def test_unrelated_tensors_are_refused_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(single_file, "_ask_diffusers", lambda shapes: single_file.LAST_GUESS)  # it takes seconds
    file = tmp_path / "resnet.safetensors"
    save_file({"layer1.0.conv.weight": torch.ones(4, 4)}, file)
    assert "no denoiser that diffusers knows" in refusal(file, tmp_path)
    for build in (tiny.wan, tiny.flux, tiny.stable_diffusion):
        folder = tiny.saved(build, tmp_path / build.__name__)
        assert "that `config` names the model" in refusal(file, tmp_path, config=str(folder))
    file.replace(tmp_path / "wan/transformer/diffusion_pytorch_model.safetensors")
    assert "weights of its transformer lack 69" in refusal(tmp_path / "wan", tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"_class_name": "Zebra"}, "has no class Zebra. It may need a newer diffusers"),
        ({"_class_name": "WanPipelin"}, "Did you mean 'WanPipeline'"),
        ({"_class_name": ["my_pipeline", "MyPipeline"]}, "never run"),
        ({"_class_name": "AutoencoderKL"}, "not a pipeline"),
        ({"vae": ["diffusers", "ZebraVae"]}, "has no class ZebraVae"),
        ({"vae": ["zebra_code", "ZebraVae"]}, "from zebra_code, which isn't installed"),
    ],
)
def test_a_folder_whose_class_is_unknown_is_refused_with_the_cause(experts, tmp_path, changes, cause):
    for part in experts.iterdir():
        if part.is_dir():
            (tmp_path / part.name).symlink_to(part)
    index = json.loads((experts / "model_index.json").read_text())
    (tmp_path / "model_index.json").write_text(json.dumps(index | changes))
    assert cause in refusal(tmp_path, tmp_path)
