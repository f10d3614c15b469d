"""Where a model's files come from: the Hub, or a single file."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from huggingface_hub.utils._http import default_client_factory
from safetensors.torch import save_file

from farm.spec.card import Options
from farm.spec.errors import SetupError
from farm.spec.model_config import ModelConfig
from farm_worker.runners.sources.fetch import fetch
from tests.support import clips, tiny
from tests.support.engine_harness import EngineHarness
from tests.support.hub import Hub
from tests.support.tiny.original import checkpoint

JOB = {"prompt": "red", "num_inference_steps": 2, "width": 32, "height": 32, "seed": 0}
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with Hub() as mock:
        huggingface_hub.set_client_factory(mock.client)
        yield mock
    huggingface_hub.set_client_factory(default_client_factory)


def fetched(source, card=None, **options):
    return fetch(
        ModelConfig(name="model", version=1, source=str(source), options=Options(**options), card=card), None, id
    )


def test_a_hub_model_stays_on_its_commit_until_it_is_reloaded(hub, tmp_path, monkeypatch):
    old, new = (tiny.saved(tiny.flux, tmp_path / str(seed), seed) for seed in (0, 1))
    (old / "farm.json").write_text('{"defaults": {"num_inference_steps": 7}}')
    first = hub.push("owner/model", old)
    engine_harness = EngineHarness("owner/model", tmp_path / "work")
    assert (engine_harness.card.revision, engine_harness.card.parameters["num_inference_steps"].default) == (first, 7)

    second = hub.push("owner/model", new)
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
        assert fetched("owner/model", engine_harness.card).revision == first
        with pytest.raises(SetupError, match="point HF_HOME at a larger disk"):
            fetched("owner/model")
    assert engine_harness.load("model", "owner/model", version=2).revision == second
    assert np.array_equal(engine_harness.render(**JOB, quality="exact"), clips.plain(new, **JOB))

    hub.stop()
    assert [fetched("owner/model", card).revision for card in (engine_harness.card, None)] == [first, second]


def test_a_modular_model_comes_from_the_hub_and_outlasts_it(hub, tmp_path):
    commit = hub.push("owner/modular", folder := tiny.saved(tiny.modular_wan, tmp_path / "model"))
    shutil.rmtree(folder)  # which its index names
    engine_harness = EngineHarness("owner/modular", tmp_path / "work")
    assert engine_harness.render(**JOB, num_frames=5).shape == (5, 32, 32, 3)
    hub.stop()
    assert [fetched("owner/modular", card).revision for card in (engine_harness.card, None)] == [commit] * 2


def test_only_one_variant_of_each_part_is_downloaded(hub, tmp_path):
    for name in ("whole.safetensors", "unet/model.bin", "unet/model.safetensors", "unet/model.fp16.safetensors"):
        (tmp_path / "model" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "model" / name).write_text(name)
    (tmp_path / "model/modular_model_index.json").write_text("{}")
    hub.push("owner/model", tmp_path / "model")
    fetched("owner/model", variant="fp16")
    assert sorted(hub.served) == ["modular_model_index.json", "unet/model.fp16.safetensors"]


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("owner/gated", {}, "owner/gated is gated. Accept its terms"),
        ("owner/gated/lone.safetensors", {}, "owner/gated is gated. Accept its terms"),
        ("owner/open/lone.safetensors", {"config": "owner/gated"}, "owner/gated is gated. Accept its terms"),
        ("owner/absent", {}, "The Hub has no owner/absent"),
        ("owner/open", {"revision": "v2"}, "owner/open has no such revision"),
        ("owner/open/absent.safetensors", {}, "owner/open has no such file"),
        ("owner/open/scaled.safetensors", {}, "scaled FP8"),
        ("owner/empty", {}, "not a diffusers pipeline"),
    ],
)
def test_a_download_that_fails_names_its_remedy(hub, tmp_path, source, options, cause):
    (folder := tmp_path / "model").mkdir()
    save_file({"to_q.weight": torch.ones(1)}, folder / "lone.safetensors")
    save_file({"to_q.weight": torch.ones(1), "to_q.scale_weight": torch.ones(1)}, folder / "scaled.safetensors")
    hub.push("owner/empty", folder)
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "FluxPipeline"}))
    for name in ("owner/open", "owner/gated"):
        hub.push(name, folder)
    hub.gated.add("owner/gated")
    with pytest.raises(SetupError, match=cause):
        fetched(source, **options)


def test_a_lone_denoiser_takes_its_other_parts_from_the_configs(hub, tmp_path):
    base, tuned = (tiny.saved(tiny.flux, tmp_path / str(seed), seed) for seed in (0, 1))
    hub.push("owner/base", base)
    hub.push("owner/tuned", tuned)
    engine_harness = EngineHarness(f"owner/tuned/transformer/{WEIGHTS}", tmp_path / "work", config="owner/base")
    assert hub.served.count(f"transformer/{WEIGHTS}") == 1
    (tuned / "transformer" / WEIGHTS).replace(base / "transformer" / WEIGHTS)
    assert np.array_equal(engine_harness.render(**JOB, quality="exact"), clips.plain(base, **JOB))


def test_a_whole_pipeline_in_one_file_takes_only_configs(hub, tmp_path):
    base, tuned = (tiny.saved(tiny.stable_diffusion, tmp_path / str(seed), seed) for seed in (0, 1))
    file = checkpoint(tuned, tmp_path / "whole.safetensors")
    hub.push("owner/base", base)
    engine_harness = EngineHarness(file, tmp_path / "work", config="owner/base")
    assert np.array_equal(engine_harness.render(**JOB, quality="exact"), clips.plain(tuned, **JOB))
    assert not [name for name in hub.served if name.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "several denoisers"), ({"pipeline": "WanModularPipeline"}, "modular")]
)
def test_a_file_is_refused_where_it_might_not_be_what_renders(tmp_path, options, cause):
    folder = tiny.saved(tiny.wan_two_experts, tmp_path / "model")
    with pytest.raises(SetupError, match=cause):
        EngineHarness(folder / "transformer_2" / WEIGHTS, tmp_path / "work", config=str(folder), **options)
