"""Learns from diffusers' own converters where a LoRA's layers go, for layouts that the farm has no table for.

They drop what they don't know, so they never get the real tensors. They get stand-ins in which each row holds
its own number, and a layer counts as placed only if all of its rows come out again.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from farm_worker.runners.diffusers.lora import contents
from farm_worker.runners.diffusers.lora.contents import Group
from farm_worker.runners.diffusers.lora.targets import Share, Targets

ROWS_APART = 2**24
"""A row's number is its layer's times this, plus its own within the layer."""
CONVERTER_ERRORS = (ValueError, KeyError, IndexError, RuntimeError, AttributeError, TypeError, AssertionError)


def trace(pipeline: Any, groups: Mapping[str, Group], targets: Targets, denoiser: str) -> dict[str, list[Share]]:
    """The shares of each layer that the pipeline's converter places whole."""
    layer_names = [name for name, group in groups.items() if _is_linear_lora(group)]
    stand_ins: dict[str, Tensor] = {}
    for number, name in enumerate(layer_names):
        stand_ins |= _stand_ins(groups[name], first_row=number * ROWS_APART)

    found: dict[str, list[Share]] = {}
    for new_name, converted in _convert(pipeline, stand_ins).items():
        numbers = _row_numbers(converted)
        shares = targets.find(new_name, denoiser)
        if numbers is None or len(shares) != 1 or len(numbers) != len(shares[0].rows):
            continue
        sources = (numbers // ROWS_APART).unique()
        if len(sources) == 1:
            found.setdefault(layer_names[sources[0]], []).append(Share(shares[0].target, numbers % ROWS_APART))
    return {name: shares for name, shares in found.items() if _has_every_row(shares, groups[name])}


def _is_linear_lora(group: Group) -> bool:
    return all(role in group.tensors and group.tensors[role].ndim == 2 for role in ("up", "down"))


def _stand_ins(group: Group, first_row: int) -> dict[str, Tensor]:
    """A LoRA of rank 1 and strength 1, under the same names."""
    outputs = len(group.tensors["up"])
    inputs = group.tensors["down"].shape[1]
    tensors = {
        "up": first_row + _counting(outputs)[:, None],
        "down": _counting(inputs)[None],
        "alpha": torch.tensor(1.0),
    }
    return {group.names[role]: tensor for role, tensor in tensors.items() if role in group.names}


def _counting(length: int) -> Tensor:
    """From 1, since converters look for blocks of zeros."""
    return torch.arange(1, length + 1, dtype=torch.float64)


def _convert(pipeline: Any, tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The converted tensors, by layer and role. There are none if the converter fails, in whatever way."""
    try:
        converted = pipeline.lora_state_dict(tensors)
    except CONVERTER_ERRORS:
        return {}
    if isinstance(converted, tuple):  # some pipelines give the alphas too
        converted = converted[0]
    layers: dict[str, dict[str, Tensor]] = {}
    for name, tensor in converted.items():
        if parsed := contents.parse(name):
            layer_name, role = parsed
            layers.setdefault(layer_name, {})[role] = tensor
    return layers


def _row_numbers(converted: dict[str, Tensor]) -> Tensor | None:
    """Where each row came from. None if the converter did more than move rows."""
    if not converted.keys() >= {"up", "down"}:
        return None
    down = converted["down"]
    if down.ndim != 2 or not torch.equal(down.double(), _counting(down.shape[1])[None]):
        return None
    return converted["up"].flatten().long() - 1


def _has_every_row(shares: list[Share], group: Group) -> bool:
    rows = torch.cat([share.rows for share in shares]).sort().values
    return torch.equal(rows, torch.arange(len(group.tensors["up"])))
