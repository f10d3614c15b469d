"""The presets' weights are too large to test with, so their settings are held against diffusers' own code."""

import inspect
import tomllib

import diffusers
import pytest

from farm.models import presets

INDEXES = {
    "wan2.2-5b": {"_class_name": "WanPipeline", "expand_timesteps": True},
    "wan2.1-1.3b": {"_class_name": "WanPipeline"},
    "wan2.1-vace-1.3b": {"_class_name": "WanVACEPipeline"},
    "wan2.2-a14b": {"_class_name": "WanPipeline", "boundary_ratio": 0.875},
    "wan2.2-a14b-i2v": {"_class_name": "WanImageToVideoPipeline", "boundary_ratio": 0.9},
    "z-image-turbo": {"_class_name": "ZImagePipeline"},
    "flux.1-dev": {"_class_name": "FluxPipeline"},
    "flux.1-schnell": {"_class_name": "FluxPipeline"},
    "qwen-image": {"_class_name": "QwenImagePipeline"},
    "sdxl": {"_class_name": "StableDiffusionXLPipeline"},
}
FAMILIES = tomllib.loads((presets.HERE / "families.toml").read_text())["family"]
CASES = [(INDEXES[model.name], model.options) for model in presets.presets() if model.name != presets.DEMO]
CASES += [(family["when"], presets.Options()) for family in FAMILIES]


@pytest.mark.parametrize(("index", "own"), CASES)
def test_options_name_only_what_the_pipeline_has(tmp_path, index, own):
    options = presets.effective_options(index, tmp_path, own)
    kinds = filter(None, [index["_class_name"], options.continuation and options.continuation.pipeline])
    taken = {name for kind in kinds for name in inspect.signature(getattr(diffusers, kind).__call__).parameters}
    assert {*options.defaults, *options.refused} <= taken
    if (continuation := options.continuation) and continuation.style != "native":
        continuer = getattr(diffusers, continuation.pipeline or index["_class_name"])
        assert continuation.style.removeprefix("masked_") in inspect.signature(continuer.__call__).parameters
