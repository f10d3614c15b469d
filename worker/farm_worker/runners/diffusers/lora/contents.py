"""Reads a LoRA's file, and sorts its tensors by the layer that each names and the role that it plays."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft.utils.other import get_pattern_key
from safetensors import safe_open
from torch import Tensor

_TAIL = r"(\.(?!bias$)[\w-]+)?(\.weight)?"
"""PEFT puts the adapter's name here, as in `lora_A.default.weight`."""
ROLES = {
    "down": r"(\.lora_A|\.lora_down|[._]lora\.down|\.lora_linear_layer\.down)" + _TAIL,
    "up": r"(\.lora_B|\.lora_up|[._]lora\.up|\.lora_linear_layer\.up)" + _TAIL,
    "up_bias": r"\.lora_B(\.[\w-]+)?\.bias",
    "mid": r"\.lora_mid\.weight",
    "alpha": r"\.(lora_)?alpha",
    "magnitude": r"\.lora_magnitude_vector" + _TAIL,
    "diff": r"\.(diff|diff_m|w_norm)",
    "diff_b": r"\.(diff_b|b_norm)",
    "dora_scale": r"\.dora_scale",
    "embedding_down": r"\.lora_embedding_A" + _TAIL,
    "embedding_up": r"\.lora_embedding_B" + _TAIL,
}
BARE_ROLES = r"\.(?P<role>lokr_(w[12](_[ab])?|t2)|hada_(w[12]_[ab]|t[12])|down|up)" + _TAIL
"""Endings that are their role's own name."""
ENDINGS = [(re.compile(f"(?:{ending})$"), role) for role, ending in ROLES.items()]
BARE_ENDING = re.compile(f"{BARE_ROLES}$")
PEFT_CONFIG = "lora_adapter_metadata"


@dataclass
class Group:
    """The tensors that a file has for one layer, by role."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Contents:
    groups: dict[str, Group]
    """By the file's name for the layer."""
    strays: list[str]
    """The tensors that have no known role, or one that another has taken."""
    peft_config: dict[str, Any]

    @property
    def tensor_count(self) -> int:
        return len(self.strays) + sum(len(group.names) for group in self.groups.values())

    def strength(self, layer_name: str, rank: int) -> float:
        """What a layer's product is multiplied by: alpha over rank, or 1 if the file gives no alpha."""
        tensors = self.groups[layer_name].tensors
        if "alpha" in tensors:
            return tensors["alpha"].item() / rank
        # A pipeline saves the config's keys under the component's name, and a denoiser saves them bare.
        component, _, path = layer_name.partition(".")
        if f"{component}.lora_alpha" in self.peft_config:
            return self._configured_strength(f"{component}.", path, rank)
        if "lora_alpha" in self.peft_config:
            return self._configured_strength("", layer_name, rank)
        return 1.0

    def _configured_strength(self, prefix: str, path: str, rank: int) -> float:
        config = self.peft_config
        alphas = config.get(f"{prefix}alpha_pattern") or {}
        alpha = alphas.get(get_pattern_key(list(alphas), path), config[f"{prefix}lora_alpha"])
        return float(alpha) / (math.sqrt(rank) if config.get(f"{prefix}use_rslora") else rank)


def read(path: Path) -> Contents:
    groups: dict[str, Group] = {}
    strays = []
    with safe_open(path, "pt") as file:
        peft_config = json.loads((file.metadata() or {}).get(PEFT_CONFIG) or "{}")
        for name in file.offset_keys():
            parsed = parse(name)
            if parsed is None:
                strays.append(name)
                continue
            layer_name, role = parsed
            group = groups.setdefault(layer_name, Group())
            if role in group.names:
                strays.append(name)
                continue
            group.names[role] = name
            group.tensors[role] = _in_memory(file.get_tensor(name))
    return Contents(groups, strays, dict(peft_config))


def parse(name: str) -> tuple[str, str] | None:
    """A tensor's layer and role, from its name."""
    for ending, role in ENDINGS:
        if found := ending.search(name):
            layer_name = name[: found.start()]
            if found[0] == ".diff_m" and not layer_name.endswith("modulation"):
                layer_name += ".modulation"  # lightx2v names only the block
            return layer_name, role
    if found := BARE_ENDING.search(name):
        return name[: found.start()], found["role"]
    return None


def _in_memory(tensor: Tensor) -> Tensor:
    """A copy that outlasts the file. Torch does no arithmetic in FP8, and bfloat16 holds each such value."""
    is_fp8 = tensor.is_floating_point() and tensor.itemsize == 1
    return tensor.to(torch.bfloat16) if is_fp8 else tensor.clone()
