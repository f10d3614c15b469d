"""Reads a tensor input, and refuses one that isn't finite or that would make a call unbounded."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from farm.spec import limits
from farm.spec.errors import InvalidRequest

TENSORS = 1024
NAME_CHARACTERS = 200
ROWS = limits.OUTPUTS
"""A pipeline renders a sample for each row of latents or embeddings, although a job keeps only the first."""
EMBEDDED_TOKENS = 32_768


def read_tensors(
    name: str,
    path: Path,
    device: torch.device,
    dtype: torch.dtype | None,
    most_values: int | None = None,
) -> Any:
    """The tensor of that name, or the only one. NAME.0 and NAME.1 make a list, and NAME.0.1 is in a list of lists.

    `dtype` applies to floats. `most_values` limits the size of the whole.
    """
    try:
        with safe_open(path, "pt") as file:
            keys = _find_keys(name, file.keys())
            shapes = [file.get_slice(key).get_shape() for key in _flatten(keys)]
            _check_size(name, shapes, most_values)
            return _map(keys, lambda key: _finite(name, file.get_tensor(key), device, dtype))
    except SafetensorError as error:
        raise InvalidRequest(f"inputs.{name}: It can't be read as safetensors. {error}") from None


def _find_keys(name: str, keys: Collection[str]) -> Any:
    """A key, or nested lists of keys."""
    if len(keys) > TENSORS or any(len(key) > NAME_CHARACTERS for key in keys):
        message = f"The limit is {TENSORS} tensors in a file, with names of {NAME_CHARACTERS} characters."
        raise InvalidRequest(f"inputs.{name}: {message}")
    present = set(keys)
    prefixes = {key[:place] for key in keys for place, letter in enumerate(f"{key}.") if letter == "."}

    def gather(key: str) -> Any:
        if key in present:
            return key
        items: list[Any] = []
        while f"{key}.{len(items)}" in prefixes:
            items.append(gather(f"{key}.{len(items)}"))
        return items

    if found := gather(name):
        return found
    if len(keys) != 1:
        raise InvalidRequest(f"inputs.{name}: The file has several tensors, and none is named {name} or {name}.0.")
    return next(iter(keys))


def _flatten(keys: Any) -> list[str]:
    return [keys] if isinstance(keys, str) else [key for item in keys for key in _flatten(item)]


def _map(keys: Any, read: Any) -> Any:
    return read(keys) if isinstance(keys, str) else [_map(item, read) for item in keys]


def _check_size(name: str, shapes: list[list[int]], most_values: int | None) -> None:
    if most_values and sum(map(math.prod, shapes)) > most_values:
        raise InvalidRequest(f"inputs.{name}: It is over this model's limit of {most_values} values. Give less.")
    if "embeds" in name:
        rows = sum(shape[0] if len(shape) == 3 else 1 for shape in shapes)
        if sum(math.prod(shape[:-1]) for shape in shapes) > EMBEDDED_TOKENS:
            raise InvalidRequest(f"inputs.{name}: The limit is {EMBEDDED_TOKENS} tokens.")
    elif "latents" in name:
        rows = max((shape[0] for shape in shapes if len(shape) >= 3), default=1)
    else:
        return
    if rows > ROWS:
        raise InvalidRequest(f"inputs.{name}: It has {rows} rows, and the limit is {ROWS}. A job renders the first.")


def _finite(name: str, tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor.to(device)
    tensor = tensor.to(device, dtype)
    if not tensor.float().isfinite().all():
        cause = "It holds NaN, infinity or a value too large for the model's precision."
        raise InvalidRequest(f"inputs.{name}: {cause} Give finite values.")
    return tensor
