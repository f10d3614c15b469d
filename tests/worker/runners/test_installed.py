"""Runners and pipeline classes come from installed packages, and get what the farm's own have."""

import json
import sys
from importlib import import_module

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from farm.spec.errors import FarmError
from farm_worker.blame import is_lasting
from tests.support import clips, example_package, tiny
from tests.support.engine_harness import EngineHarness
from tests.support.fetching import failure, fetched

JOB = {"prompt": "red circle", "num_inference_steps": 12}
OWN_CODE = """
import diffusers
import torch
from diffusers import ModelMixin
from farm.spec.card import Continuation
from farm_worker.runners.torch_runner import Description, Motion, Output, TorchRunner

class Vae(diffusers.AutoencoderKL):
    pass

class Negative(diffusers.StableDiffusionPipeline):
    def run_safety_checker(self, image, device, dtype):
        return -image, None

class Fader(TorchRunner):
    def load(self, source, *, fps):
        self.fps = fps
        assert (source / "config.json").is_file()
        return {}

    def describe(self):
        continuation = Continuation(style="image")
        motion = Motion(fps=self.fps, frame_step=1, min_frames=2, window=4, continuation=continuation)
        defaults = {"width": 16, "height": 16, "num_frames": 4, "gain": 1.0}
        return Description(defaults, inputs={"image": "image"}, motion=motion)

    def generate(self, job):
        size = (1, 3, job.settings["height"], job.settings["width"])
        first = torch.ones(size) if job.history is None else job.history
        return Output(torch.cat([first * job.settings["gain"] ** n for n in range(job.settings["num_frames"])]))
"""
ENTRY_POINTS = """
[diffusion_farm.pipelines]
NegativePipeline = own_code:Negative
[diffusion_farm.runners]
fader = own_code:Fader
broken = own_code_that_is_absent:Runner
no-runner = own_code:Vae
"""


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The weights of the example's model, whose package is installed meanwhile."""
    folder = tmp_path_factory.mktemp("example")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(example_package.install(folder))
        save_file(import_module("kv_painter.train").train(steps=2).state_dict(), folder / "painter.safetensors")
        yield folder / "painter.safetensors"


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    metadata = tmp_path / "site/own_code-1.2.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: own-code\nVersion: 1.2\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "site/own_code.py").write_text(OWN_CODE)
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield
    sys.modules.pop("own_code", None)


def by_itself(weights, prompt, num_inference_steps, seed):
    """The example's picture, with no farm."""
    model = import_module("kv_painter.model")
    modules = model.build()
    modules.load_state_dict(load_file(weights))
    picture = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    with torch.no_grad():
        cache = modules["reader"](model.tokenize(prompt)[None])
        for left in range(num_inference_steps, 0, -1):
            picture += (modules["flow"](picture, torch.tensor([left / num_inference_steps]), cache) - picture) / left
    return ((picture / 2 + 0.5).clamp(0, 1) * 255).round().permute(0, 2, 3, 1).numpy()


@pytest.mark.slow
@pytest.mark.usefixtures("every_call_is_short")
def test_the_example_is_stacked_with_another_job_and_takes_another_job_s_cache(example, tmp_path):
    engine = EngineHarness(example, tmp_path, runner="kv-painter")
    assert all(engine.card.abilities.model_dump().values())
    assert "kv-painter 0.1.0" in engine.model.runner.library_versions
    cache = load_file(engine.start(prompt="blue square", format="latents").file())
    engine.render(**JOB)  # a call is timed before any is stacked
    prompted = engine.start(**JOB, seed=1)
    cached = engine.start(num_inference_steps=12, seed=2, inputs={"prompt_embeds": cache})
    assert np.abs(prompted.frames() - by_itself(example, **JOB, seed=1)).max() <= 1
    assert np.abs(cached.frames() - by_itself(example, "blue square", 12, seed=2)).max() <= 1
    assert prompted.task.max_batch == cached.task.max_batch == 2
    assert "Give a job of this model" in engine.start(inputs={"prompt_embeds": {"a": torch.ones(3)}}).finish().message

    quick = engine.start(**JOB | {"num_inference_steps": 30}, quality="fast")
    assert quick.finish() is None
    assert quick.task.computed < 30


def test_a_video_runner_gets_its_options_its_settings_and_its_history(own_code, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    options = {"runner": "fader", "runner_options": {"fps": 5}, "defaults": {"gain": 0.5}}
    engine = EngineHarness(tmp_path / "model", tmp_path / "work", **options)
    assert engine.card.motion.fps == 5
    assert engine.render(num_frames=3)[:, 0, 0, 0].tolist() == [255, 128, 64]
    levels = engine.render(num_frames=7, params={"gain": 0.9})[:, 0, 0, 0]
    assert np.abs(levels - 255 * 0.9 ** np.arange(7)).max() <= 1


def test_a_runner_s_folder_comes_from_the_hub_without_its_code(own_code, hub, tmp_path):
    folder = tmp_path / "model"
    (folder / "part").mkdir(parents=True)
    for name in ("config.json", "modeling.py", "weights.bin"):
        (folder / name).write_text("{}")
    save_file({"a": torch.ones(1)}, folder / "part/model.safetensors")
    hub.push("owner/model", folder)
    error = failure("owner/model", runner="fadr")
    assert "Did you mean 'fader'" in error.message
    assert not is_lasting(error)
    assert hub.requests == []
    fetched("owner/model", runner="fader")
    assert sorted(hub.served) == ["config.json", "part/model.safetensors"]


@pytest.mark.parametrize(("runner", "cause"), [("broken", "can't be imported"), ("no-runner", "derive from Runner")])
def test_a_faulty_package_is_named(own_code, tmp_path, runner, cause):
    save_file({"a": torch.ones(1)}, tmp_path / "a.safetensors")
    with pytest.raises(FarmError, match=cause):
        EngineHarness(tmp_path / "a.safetensors", tmp_path / "work", runner=runner)


@pytest.mark.parametrize("class_name", ["NegativePipeline", ["pipeline", "NegativePipeline"]])
def test_an_installed_pipeline_is_used_and_the_model_s_own_code_is_not(own_code, tmp_path, class_name):
    folder = tiny.saved(tiny.stable_diffusion, tmp_path / "model")
    job = {"prompt": "red", "num_inference_steps": 2, "width": 32, "height": 32, "seed": 0}
    positive = clips.plain(folder, **job)
    index = json.loads((folder / "model_index.json").read_text())
    index |= {"_class_name": class_name, "vae": ["own_code", "Vae"]}
    (folder / "model_index.json").write_text(json.dumps(index))
    (folder / "pipeline.py").write_text("raise SystemExit('The model ran its own code.')")
    engine = EngineHarness(folder, tmp_path / "work")
    assert np.abs(engine.render(**job) + positive.astype(int) - 255).max() <= 1
