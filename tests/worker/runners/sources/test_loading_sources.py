"""Each kind of source renders what plain diffusers does, and the engine loads it with no call to the Hub."""

import json
import shutil

import numpy as np
import pytest

from farm.spec.errors import FarmError
from tests.support import clips, tiny
from tests.support.engine_harness import EngineHarness
from tests.support.fetching import fetched
from tests.support.tiny.original import checkpoint

pytestmark = pytest.mark.slow

JOB = {"prompt": "red", "num_inference_steps": 2, "width": 32, "height": 32, "seed": 0}
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def load(hub, tmp_path):
    """Fetches and loads a model, and fails if anything but the download process has called the Hub."""

    def load_model(source, **options):
        engine = EngineHarness(source, tmp_path / "work", **options)
        assert hub.requests_from_this_process == []
        return engine

    return load_model


def test_a_hub_model_stays_on_its_commit_until_it_is_reloaded(hub, load, tmp_path):
    old = tiny.saved(tiny.flux, tmp_path / "old", seed=0)
    new = tiny.saved(tiny.flux, tmp_path / "new", seed=1)
    (old / "farm.json").write_text('{"defaults": {"num_inference_steps": 7}}')
    first = hub.push("owner/model", old)
    engine = load("owner/model")
    assert engine.card.revision == first
    assert engine.card.parameters["num_inference_steps"].default == 7

    second = hub.push("owner/model", new)
    assert fetched("owner/model", loaded_at=first).revision == first
    assert engine.load("model", "owner/model", version=2).revision == second
    assert np.array_equal(engine.render(**JOB, quality="exact"), clips.plain(new, **JOB))


def test_a_modular_model_takes_components_from_other_repositories_and_outlasts_the_hub(hub, load, tmp_path):
    folder = tiny.saved(tiny.modular_wan, tmp_path / "model")
    hub.push("owner/base", folder)
    index = json.loads((folder / "modular_model_index.json").read_text())
    for name in ("vae", "tokenizer"):
        index[name][2]["pretrained_model_name_or_path"] = "owner/base"
        shutil.rmtree(folder / name)
    (folder / "modular_model_index.json").write_text(json.dumps(index))
    commit = hub.push("owner/modular", folder)
    shutil.rmtree(folder)  # its index names it as the place of the other components
    assert load("owner/modular").render(**JOB, num_frames=5).shape == (5, 32, 32, 3)
    assert hub.served.count(f"transformer/{WEIGHTS}") == 1

    hub.requests.clear()
    assert fetched("owner/modular", loaded_at=commit).revision == commit
    assert hub.requests == []


def test_a_lone_denoiser_takes_its_other_components_from_the_configs(hub, load, tmp_path):
    base = tiny.saved(tiny.flux, tmp_path / "base", seed=0)
    tuned = tiny.saved(tiny.flux, tmp_path / "tuned", seed=1)
    hub.push("owner/base", base)
    commit = hub.push("owner/tuned", tuned)
    source = f"owner/tuned/transformer/{WEIGHTS}"
    engine = load(source, config="owner/base")
    assert hub.served.count(f"transformer/{WEIGHTS}") == 1
    (tuned / "transformer" / WEIGHTS).replace(base / "transformer" / WEIGHTS)
    assert np.array_equal(engine.render(**JOB, quality="exact"), clips.plain(base, **JOB))

    hub.requests.clear()
    fetched(source, config="owner/base", loaded_at=commit)
    assert hub.requests == []


def test_a_whole_pipeline_in_one_file_takes_only_the_configs_that_diffusers_guesses(hub, load, tmp_path):
    base = tiny.saved(tiny.stable_diffusion, tmp_path / "base", seed=0)
    tuned = tiny.saved(tiny.stable_diffusion, tmp_path / "tuned", seed=1)
    file = checkpoint(tuned, tmp_path / "whole.safetensors")
    hub.push("stable-diffusion-v1-5/stable-diffusion-v1-5", base)
    assert np.array_equal(load(file).render(**JOB, quality="exact"), clips.plain(tuned, **JOB))
    assert not [name for name in hub.served if name.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("options", "cause"), [({}, "several denoisers"), ({"pipeline": "WanModularPipeline"}, "modular")]
)
def test_a_file_is_refused_where_it_might_not_be_what_renders(tmp_path, options, cause):
    folder = tiny.saved(tiny.wan_two_experts, tmp_path / "model")
    with pytest.raises(FarmError, match=cause):
        EngineHarness(folder / "transformer_2" / WEIGHTS, tmp_path / "work", config=str(folder), **options)
