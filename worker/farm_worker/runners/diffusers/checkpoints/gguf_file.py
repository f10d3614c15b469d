"""Reads a GGUF checkpoint. The file is mapped, not copied."""

from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers.quantizers.gguf.utils import dequantize_functions
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, ReaderTensor
from torch import Tensor

from farm_worker.runners.diffusers.checkpoints.stored import Encoding, Floats, Stored
from farm_worker.runners.runner import InvalidModel
from farm_worker.runners.sources import tensor_files

FLOATS = {
    GGMLQuantizationType.F64: torch.float64,
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
DECODERS = {int(kind): decode for kind, decode in dequantize_functions.items()}


@dataclass(frozen=True)
class Blocks:
    """Its fields are plain numbers, on which compiled code can depend."""

    type_number: int
    block_values: int
    block_bytes: int

    def decode(self, packed: Tensor) -> Tensor:
        blocks = packed.view(torch.uint8).reshape(-1, self.block_bytes)
        values: Tensor = DECODERS[self.type_number](blocks, self.block_values, self.block_bytes)
        return values


def read(file: Path) -> dict[str, Stored | Tensor]:
    reader = GGUFReader(file, mode="c")  # a write changes only this process's copy
    tensors: dict[str, Stored | Tensor] = {}
    for tensor in reader.tensors:
        packed = torch.from_numpy(tensor.data.view("int8"))
        tensors[tensor.name] = Stored(packed, _encoding_of(tensor), tensor_files.gguf_shape(reader, tensor))
    return tensors


def _encoding_of(tensor: ReaderTensor) -> Encoding:
    kind = tensor.tensor_type
    if kind in FLOATS:
        return Floats(FLOATS[kind])
    if kind in DECODERS:
        return Blocks(int(kind), *GGML_QUANT_SIZES[kind])
    remedy = "Use a file in Q8_0, one of Q2_K to Q6_K, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL or IQ4_XS."
    raise InvalidModel(f"Its tensor {tensor.name} is in GGUF's {kind.name}, which can't be unpacked. {remedy}")
