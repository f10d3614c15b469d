"""Reads a safetensors checkpoint, and joins each FP8 weight to its scale. The file is mapped, not copied."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from farm_worker.runners.diffusers.checkpoints.stored import Floats, Stored
from farm_worker.runners.runner import InvalidModel
from farm_worker.runners.sources import tensor_files

FP8_BOOKKEEPING = ("scaled_fp8", ".scale_input", ".input_scale", ".comfy_quant")
"""A marker, and what only a product in FP8 would need."""
OTHER_FILE = "Use the model's 16-bit, scaled FP8 or GGUF file."


def read(file: Path) -> dict[str, Stored | Tensor]:
    """Each tensor by its name in the file. Those of integers are given as they are."""
    tensors = {name: tensor for name, tensor in load_file(file).items() if not name.endswith(FP8_BOOKKEEPING)}
    scales = {name: tensors.pop(name) for name in list(tensors) if name.endswith(tensor_files.FP8_SCALES)}
    stored = {name: _from_floats(tensor) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    for name, scale in scales.items():
        weight_name = name.rpartition(".")[0] + ".weight"
        stored[weight_name] = _scaled(stored.get(weight_name), scale, name)
    return stored


def _from_floats(tensor: Tensor) -> Stored:
    return Stored(torch.atleast_1d(tensor).view(torch.int8), Floats(tensor.dtype), tuple(tensor.shape))


def _scaled(weight: Stored | Tensor | None, scale: Tensor, name: str) -> Stored:
    if not isinstance(weight, Stored):
        raise InvalidModel(f"Its tensor {name} scales no FP8 weight: it may be in INT8 or FP4. {OTHER_FILE}")
    is_for_rows = scale.shape[:1] == weight.shape[:1] == (scale.numel(),)
    if not scale.is_floating_point() or not (scale.numel() == 1 or is_for_rows):
        raise InvalidModel(f"Its tensor {name} has scales for blocks of a weight, which aren't read. {OTHER_FILE}")
    return replace(weight, scale=scale.float().reshape(-1, *[1] * (len(weight.shape) - 1)))
