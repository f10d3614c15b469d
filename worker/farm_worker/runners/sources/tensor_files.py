"""Reads the header of a safetensors or GGUF file, with no torch. It also tells whether the file is whole."""

from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from farm_worker.runners.sources import layout

if TYPE_CHECKING:
    from gguf import GGUFReader, ReaderTensor

Shapes = dict[str, tuple[int, ...]]
FP8_SCALES = (".scale_weight", ".weight_scale")
"""ComfyUI's older name, which Kijai's files have too, and its newer."""


def is_gguf(file: Path) -> bool:
    return file.suffix == ".gguf"


def is_quantized(file: Path) -> bool:
    return is_gguf(file) or any(name.endswith(FP8_SCALES) for name in shapes(file))


def shapes(file: Path) -> Shapes:
    """The shape of each tensor's values, by its name. Raises SetupError if the file is cut short."""
    try:
        if is_gguf(file):
            return _gguf_shapes(file)
        with safe_open(file, framework="numpy") as tensors:
            return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.offset_keys()}
    except (SafetensorError, ValueError, IndexError, KeyError) as error:
        raise layout.cut_short(file) from error


def _gguf_shapes(file: Path) -> Shapes:
    from gguf import GGUFReader  # a supervisor, and each download's process, would be slower to start

    reader = GGUFReader(file)
    return {tensor.name: gguf_shape(reader, tensor) for tensor in reader.tensors}


def gguf_shape(reader: "GGUFReader", tensor: "ReaderTensor") -> tuple[int, ...]:
    """GGUF lists axes from the last. ComfyUI's files reshape some tensors to suit the blocks, and say so."""
    original = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
    lengths = original.contents() if original else reversed(tensor.shape)
    return tuple(int(length) for length in lengths)
