"""Finds the parameters of a pipeline that a LoRA means by a name, whichever trainer wrote it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from diffusers.models.normalization import AdaLayerNormContinuous
from torch import Tensor, nn

from farm_worker.runners.diffusers.lora import original_names

PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DENOISER_PREFIX = re.compile(
    r"(base_model|model|diffusion_model|transformer|unet|pipe|dit|vace|_orig_mod)\."
    r"|(lora_unet|lora_transformer|lycoris)_+"
)
ENCODER_PREFIXES = {
    r"lora_te1?_|text_encoders\.clip_l\.transformer\.": ["text_encoder"],
    r"lora_te2_|text_encoders\.clip_g\.transformer\.": ["text_encoder_2"],
    r"lora_te3_|text_encoders\.t5xxl\.transformer\.": ["text_encoder_3", "text_encoder_2"],
}
"""FLUX's T5 is kohya's third encoder, and diffusers' second."""


@dataclass(frozen=True)
class Target:
    """One parameter of a pipeline."""

    component: str
    path: str
    """That of its layer, within the component."""
    layer: Any
    name: str

    @property
    def parameter(self) -> Any:
        return getattr(self.layer, self.name, None)

    @property
    def is_quantized(self) -> bool:
        return type(self.parameter) is not nn.Parameter or self.parameter.dtype not in PLAIN_DTYPES

    @property
    def compute_dtype(self) -> torch.dtype:
        dtype = getattr(self.layer, "compute_dtype", None) or self.parameter.dtype
        return dtype if dtype in PLAIN_DTYPES else torch.float32

    @property
    def shape(self) -> tuple[int, ...]:
        """That of its values, however they are stored."""
        if self.name == "weight" and hasattr(self.layer, "in_features"):
            return (self.layer.out_features, self.layer.in_features)
        return tuple(self.parameter.shape)

    def bias(self) -> "Target":
        return replace(self, name="bias")


@dataclass(frozen=True)
class Share:
    """A target, and the rows that are for it, of what a file has for one layer."""

    target: Target
    rows: Tensor


class Targets:
    """Every parameter of a pipeline but the biases, by name."""

    def __init__(self, components: Mapping[str, Any]) -> None:
        self._components = components
        self._by_name = {name: dict(_targets_of(name, module)) for name, module in components.items()}
        self._rules = {name: _compile(original_names.renames_for(module)) for name, module in components.items()}

    def find(self, layer_name: str, denoiser: str) -> list[Share]:
        """What a file's layer stands for, when the file is for that denoiser. Empty if the pipeline has none such."""
        for component, name in self._readings(layer_name, denoiser):
            if shares := self._find_in(component, _flat(name)):
                return shares
        return []

    def _readings(self, name: str, denoiser: str) -> Iterator[tuple[str, str]]:
        """The ways to split a name into a component, and a name within that."""
        root, _, rest = name.partition(".")
        if root in self._components and root != "transformer":  # which each expert's file says
            yield root, rest
        for prefix, components in ENCODER_PREFIXES.items():
            if found := re.match(prefix, name):
                yield from ((each, name[found.end() :]) for each in components if each in self._components)
        yield denoiser, name
        while found := DENOISER_PREFIX.match(name):
            name = name[found.end() :]
            yield denoiser, name

    def _find_in(self, component: str, name: str) -> list[Share]:
        known = self._by_name[component]
        if name in known:
            return _deal_rows([known[name]])
        for pattern, replacement in self._rules[component]:
            name = pattern.sub(replacement, name)
        parts = _expand_braces(name)
        if not all(part in known for part in parts):
            return []
        shares = _deal_rows([known[part] for part in parts])
        return [self._in_diffusers_order(share) for share in shares]

    def _in_diffusers_order(self, share: Share) -> Share:
        """This norm's makers put the shift's rows before the scale's, and diffusers after."""
        target = share.target
        parent = self._components[target.component].get_submodule(target.path.rpartition(".")[0])
        if isinstance(parent, AdaLayerNormContinuous):
            return Share(target, share.rows.roll(len(share.rows) // 2))
        return share


def _targets_of(component: str, module: nn.Module) -> Iterator[tuple[str, Target]]:
    for path, layer in module.named_modules(remove_duplicate=False):
        for name, _ in layer.named_parameters(recurse=False):
            if name != "bias":
                full_name = path if name == "weight" else f"{path}.{name}".lstrip(".")
                yield _flat(full_name), Target(component, path, layer, name)


def _deal_rows(targets: list[Target]) -> list[Share]:
    counts = [target.shape[0] if target.shape else 1 for target in targets]
    rows = torch.arange(sum(counts)).split(counts)
    return [Share(target, own_rows) for target, own_rows in zip(targets, rows, strict=True)]


def _flat(name: str) -> str:
    return name.replace(".", "_")


def _compile(renames: original_names.Renames) -> list[tuple[re.Pattern[str], str]]:
    """Rules for flat names. Each starts at a word's start, and ends at a word's end or just after one."""
    return [(re.compile(rf"(?<![^_]){_flat(old)}((?![^_])|(?<=_))"), _flat(new)) for old, new in renames.items()]


def _expand_braces(name: str) -> list[str]:
    found = re.fullmatch(r"(.*)\{(.*)\}", name)
    return [found[1] + ending for ending in found[2].split(",")] if found else [name]
