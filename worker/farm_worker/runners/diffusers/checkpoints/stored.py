"""A tensor of floats as a file packs it, and how it is unpacked."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

E4M3_OVER_FLOAT16 = 2.0**8
"""Their exponents' biases are 7 and 15."""


class Encoding(Protocol):
    def decode(self, packed: Tensor) -> Tensor:
        """The values that these bytes hold, in their order, in any shape and float dtype."""


@dataclass(frozen=True)
class Floats:
    dtype: torch.dtype

    def decode(self, packed: Tensor) -> Tensor:
        if self.dtype == torch.float8_e4m3fn and torch.compiler.is_compiling():
            return e4m3_by_bits(packed)
        values = packed.view(self.dtype)
        return values.half() if values.itemsize == 1 else values


@dataclass(frozen=True)
class Stored:
    """A tensor of floats, still packed."""

    packed: Tensor
    """Its bytes, as int8."""
    encoding: Encoding
    shape: tuple[int, ...]
    scale: Tensor | None = None
    """One number, or a column with one for each row."""

    def unpack(self, dtype: torch.dtype) -> Tensor:
        return unpack(self.packed, self.encoding, self.shape, self.scale, dtype)

    def rows(self, numbers: Tensor) -> "Stored":
        """Some of its rows. A run of neighbours stays a view of the file."""
        first = int(numbers[0])
        is_run = torch.equal(numbers, torch.arange(first, first + len(numbers)))
        if is_run and len(numbers) == self.shape[0]:
            return self
        chosen = slice(first, first + len(numbers)) if is_run else numbers
        scale = self.scale[chosen] if self.scale is not None and self.scale.numel() > 1 else self.scale
        packed = self.packed.reshape(self.shape[0], -1)[chosen]
        return Stored(packed, self.encoding, (len(numbers), *self.shape[1:]), scale)


def unpack(
    packed: Tensor, encoding: Encoding, shape: tuple[int, ...], scale: Tensor | None, dtype: torch.dtype
) -> Tensor:
    values = encoding.decode(packed).reshape(shape)
    return values.to(dtype) if scale is None else (values * scale).to(dtype)


def e4m3_by_bits(packed: Tensor) -> Tensor:
    """Widen FP8 without naming its dtype, which Triton refuses on cards older than Ada."""
    sign_extended = packed.to(torch.int16) << 7
    return (sign_extended & ~0x4000).view(torch.float16) * E4M3_OVER_FLOAT16
