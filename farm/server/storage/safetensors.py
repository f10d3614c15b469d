"""Tells a whole safetensors file from anything else by its header alone, with no torch."""

import math
import re
from collections.abc import Callable

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError
from pydantic_core import from_json

from farm.spec.values import refused

HEADER_BYTES = 2**24
MOST_DIMENSIONS = 32
LOOKALIKES = {
    (b"PK\x03\x04", b"\x80"): "It is a pickle (.pt, .ckpt or .bin), which can run code. Save it as safetensors.",
    (b"version h",): "It is a Git LFS pointer, not the file itself. Run `git lfs pull`.",
    (b"GGUF",): "It is GGUF, which only a model's .gguf file may be.",
    (b"<",): "It is a web page, not the file itself. Download it again.",
}


class Tensor(BaseModel):
    dtype: str
    shape: list[NonNegativeInt]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]

    @property
    def is_whole(self) -> bool:
        bits = re.search(r"[0-9]{1,3}", self.dtype)
        start, stop = self.data_offsets
        bits_each = int(bits[0]) if bits else 8
        return len(self.shape) <= MOST_DIMENSIONS and math.prod(self.shape) * bits_each == 8 * (stop - start)


TENSORS = TypeAdapter(dict[str, Tensor])


def begins_one(opening: bytes) -> bool:
    """Whether a file's first nine bytes could be those of a safetensors file."""
    return opening[8:9] == b"{" and int.from_bytes(opening[:8], "little") <= HEADER_BYTES


def tensor_names(param: str, size: int, read_start: Callable[[int], bytes]) -> list[str]:
    """Check a file and list its tensors. `read_start(n)` gives its first n bytes. A refusal blames `param`."""
    opening = read_start(9)
    length = int.from_bytes(opening[:8], "little")
    if not begins_one(opening):
        causes = (cause for marks, cause in LOOKALIKES.items() if opening.startswith(marks))
        raise refused(param, next(causes, "It is not a safetensors file."))
    try:
        header = from_json(read_start(8 + length)[8:])
        header.pop("__metadata__", None)
        tensors = TENSORS.validate_python(header)
    except (ValueError, ValidationError):
        raise refused(param, "Its safetensors header is damaged or cut short.") from None
    end = 0
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.data_offsets):
        if tensor.data_offsets[0] != end or not tensor.is_whole:
            raise refused(param, "Its safetensors header is damaged.")
        end = tensor.data_offsets[1]
    whole = 8 + length + end
    if whole != size:
        raise refused(param, f"It has {size} bytes where its header promises {whole}. Was a download cut short?")
    if not tensors:
        raise refused(param, "It holds no tensors.")
    return list(tensors)
