"""What a GPU does at `lossless`, as far as a CPU can: the rewrites, and the half-precision VAE."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from farm_worker.speed import backend, rewrites
from farm_worker.speed.decoder import Decoder
from tests.support.families import FAMILIES, values_of

pytestmark = pytest.mark.slow

RULES_THAT_FIRE = {
    "sdxl": {"group_norm", "layer_norm"},
    "sd3": {"layer_norm", "gelu"},
    "flux.1": {"layer_norm", "gelu", "linear_by_parts", "quarter_turn"},
    "flux.2": {"layer_norm", "linear_by_parts", "quarter_turn"},
    "qwen-image": {"layer_norm", "gelu"},
    "z-image": set(),
    "ltx": {"gelu", "quarter_turn"},
    "cogvideox": {"layer_norm", "gelu"},
    "hunyuan-video": {"layer_norm", "gelu", "linear_by_parts", "quarter_turn"},
    "wan-vace": {"layer_norm", "gelu"},
    "skyreels-v2": {"layer_norm", "gelu"},
    "stable-audio": {"layer_norm"},
}
"""In single precision on a CPU. The only rule for Z-Image's blocks is for a rotary embedding in bfloat16."""


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch):
    """Torch would hand this file's graphs to other tests, and theirs to these."""
    monkeypatch.setattr(
        backend,
        "compile_fx",
        lambda module, *args, **kwargs: module,
    )  # Inductor would take minutes
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def fired(monkeypatch):
    """Counts the nodes that each rule replaced."""
    counts = Counter()

    def counting(rule):
        def apply(node, recipe):
            replacement = rule(node, recipe)
            if replacement is not None:
                counts[rule.__name__] += 1
            return replacement

        return apply

    monkeypatch.setattr(rewrites, "RULES", {target: counting(rule) for target, rule in rewrites.RULES.items()})
    return counts


@pytest.mark.parametrize("name", RULES_THAT_FIRE)
def test_a_family_is_rewritten_and_renders_near_its_exact_result(harness_of, monkeypatch, fired, name):
    family = FAMILIES[name]
    harness, _ = harness_of(family.build, compile="on")
    runner = harness.model.runner
    stand_in = Decoder.stand_in

    def halved_unless_exact(self, recipe, verifier):
        half_vae = recipe.compiled and runner.traits.can_halve_vae
        return stand_in(self, replace(recipe, half_vae=half_vae, verifies=False), verifier)

    monkeypatch.setattr(Decoder, "stand_in", halved_unless_exact)
    job = {"prompt": "a red circle", "num_inference_steps": 2, **family.request}
    quick = harness.start(**job)
    exact = harness.start(**job, quality="exact")
    assert np.abs(values_of(quick) - values_of(exact)).mean() < 0.5
    assert set(fired) == RULES_THAT_FIRE[name]
    assert quick.metrics().compiled
    assert (runner._decoder._half_vae is None) == bool(harness.card.sound)
    assert harness.notes() == []
