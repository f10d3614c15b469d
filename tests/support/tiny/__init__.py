"""Real diffusers pipelines, small and with random weights."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from tests.support.tiny.pictures import *  # noqa: F403
from tests.support.tiny.video import *  # noqa: F403

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")


def saved(build, folder, seed=0):
    torch.manual_seed(seed)
    build().save_pretrained(str(folder))
    return folder


def lora_file(path, parts, seed=0, rank=4, layers=("to_q", "to_v", "q_proj")):
    """Write a LoRA for the linear layers with those names.

    `parts` maps components' names to modules.
    """
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for prefix, part in parts.items():
        for name, layer in part.named_modules():
            if name.endswith(layers) and isinstance(layer, torch.nn.Linear):
                for side, shape in {
                    "A": (rank, layer.in_features),
                    "B": (layer.out_features, rank),
                }.items():
                    weights[f"{prefix}.{name}.lora_{side}.weight"] = 0.3 * torch.randn(shape, generator=generator)
    save_file(weights, path)
    return path
