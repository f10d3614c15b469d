"""The presets' weights are too large to test with, so their settings are held against diffusers' own code."""

import inspect
import math
import re
import tomllib
from pathlib import Path

import diffusers
import pytest

from farm.models import presets
from farm.spec.card import Options
from farm_worker.runners.diffusers.schedulers import SHIFT

WORKING_ROOM_GB = 6.4
USABLE_RAM_SHARE = 0.9
INDEXES = {
    "wan2.2-5b": {"_class_name": "WanPipeline", "expand_timesteps": True},
    "fastwan2.2-5b": {"_class_name": "WanDMDPipeline", "expand_timesteps": True},
    "wan2.1-1.3b": {"_class_name": "WanPipeline"},
    "wan2.1-vace-1.3b": {"_class_name": "WanVACEPipeline"},
    "wan2.2-a14b": {"_class_name": "WanPipeline", "boundary_ratio": 0.875},
    "wan2.2-a14b-i2v": {"_class_name": "WanImageToVideoPipeline", "boundary_ratio": 0.9},
    "wan2.2-a14b-4step": {"_class_name": "WanPipeline", "boundary_ratio": 0.875},
    "wan2.2-a14b-i2v-4step": {"_class_name": "WanImageToVideoPipeline", "boundary_ratio": 0.9},
    "ltx-2.5": {"_class_name": "LTX2Pipeline"},
    "flux.2-klein-4b": {"_class_name": "Flux2KleinPipeline"},
    "z-image-turbo": {"_class_name": "ZImagePipeline"},
    "flux.1-dev": {"_class_name": "FluxPipeline"},
    "flux.1-schnell": {"_class_name": "FluxPipeline"},
    "qwen-image": {"_class_name": "QwenImagePipeline"},
    "sdxl": {"_class_name": "StableDiffusionXLPipeline"},
}
PRESETS = {model.name: model.options for model in presets.presets() if model.source not in presets.BUILT_IN_SOURCES}
FAMILIES = tomllib.loads((presets.HERE / "families.toml").read_text())["family"]


def members(family):
    return [name for name in dir(diffusers) if name.endswith("Pipeline") and re.match(family["classes"], name)]


CASES = [(INDEXES[name], options) for name, options in PRESETS.items()]
CASES += [
    ({"_class_name": name, **family.get("when", {})}, Options())
    for family in FAMILIES
    if family.keys() & {"defaults", "refused", "continuation"}
    for name in members(family)
]


@pytest.mark.parametrize(("index", "own"), CASES)
def test_options_name_only_what_the_pipeline_has(tmp_path, index, own):
    options = presets.effective_options(index, tmp_path, own)
    main = options.pipeline or index["_class_name"]
    kinds = filter(None, [main, options.continuation and options.continuation.pipeline])
    taken = {name for kind in kinds for name in inspect.signature(getattr(diffusers, kind).__call__).parameters}
    assert {*options.defaults, *options.refused} <= {*taken, SHIFT}
    if (continuation := options.continuation) and continuation.style != "native":
        continuer = getattr(diffusers, continuation.pipeline or main)
        assert continuation.style.removeprefix("masked_") in inspect.signature(continuer.__call__).parameters


def test_each_family_names_pipelines_that_exist():
    patterns = [pattern for family in FAMILIES for pattern in re.split(r"\|(?![^(]*\))", family["classes"])]
    assert [pattern for pattern in patterns if not members({"classes": pattern})] == []


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("z-image-turbo", "num_inference_steps"),
        ("z-image-turbo", "guidance_scale"),
        ("flux.1-schnell", "num_inference_steps"),
        ("wan2.2-5b", "negative_prompt"),
    ],
)
def test_a_default_is_that_of_diffusers_example(name, argument):
    example = getattr(diffusers, INDEXES[name]["_class_name"]).__call__.__doc__
    assert re.search(rf'{argument} ?= ?"?{re.escape(str(PRESETS[name].defaults[argument]))}[",]', example)


@pytest.mark.parametrize(
    ("name", "advised"),
    [
        ("wan2.1-1.3b", {"guidance_scale": 6, "flow_shift": 8}),
        ("wan2.1-vace-1.3b", {"flow_shift": 16}),
        ("wan2.2-a14b-i2v", {"flow_shift": 3}),
    ],
)
def test_a_default_is_what_wans_makers_advise(name, advised):
    assert PRESETS[name].defaults.items() >= advised.items()


@pytest.mark.parametrize("name", PRESETS)
def test_the_models_page_gives_a_presets_own_figures(name):
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    memory = presets.memory_of(name)
    gpu = [math.ceil(size + WORKING_ROOM_GB) for size in (memory.weights_gb, memory.largest_part_gb)]
    ram = math.ceil(memory.weights_gb / USABLE_RAM_SHARE)
    cells = " | ".join(f"{figure:g}" for figure in [PRESETS[name].download_gb, *gpu, ram])
    assert f"| `{name}` | {cells} |" in page


def test_an_admins_options_add_to_the_familys(tmp_path):
    own = Options(pipeline="WanImageToVideoPipeline", component_dtypes={"text_encoder": "float16"}, refused=["latents"])
    options = presets.effective_options(INDEXES["wan2.2-5b"], tmp_path, own)
    assert options.fps == 24
    assert options.window == 121
    assert options.component_dtypes["vae"] == "float32"
    assert {"last_image", "latents"} <= set(options.refused)
