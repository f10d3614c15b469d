"""Linear layers in FP8, arranged so that outliers cost no more accuracy than ordinary values.

The plain functions run on traced values, and the compiler fuses their scaling into the kernels on either side.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.library import custom_op
from torch.linalg import vector_norm
from torch.utils.dlpack import from_dlpack

from farm_worker.calls.device import nvidia_capability
from farm_worker.speed import kernels  # noqa: F401 - it registers `stored`

HALF_DTYPES = (torch.float16, torch.bfloat16)
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
TINY = 1e-12
ROUNDING = 1.15
"""The most that a product can grow when both of its factors are rounded to FP8."""
FROM_CHANNELS = 1024
"""Below this, on an H100, the stock kernel is as fast."""
ops = torch.ops.farm


def runs_on(device: torch.device) -> bool:
    return nvidia_capability(device) >= (8, 9)


def suits(weight: Tensor) -> bool:
    """Whether a linear layer with this weight is quicker in FP8."""
    if weight.ndim != 2 or weight.dtype not in HALF_DTYPES:
        return False
    return all(side % 16 == 0 and side >= FROM_CHANNELS for side in weight.shape)


def quantize(values: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
    """The values in FP8, and the scale that gives them back. None of them may exceed `bound`."""
    scale = ops.stored.default(bound.float().clamp_min(TINY) / FP8_MAX)
    quantized = (values.float() * ops.stored.default(scale.reciprocal())).to(FP8)
    return ops.stored.default(quantized), scale


def largest(tokens: Tensor) -> Tensor:
    """Each token's largest channel."""
    return tokens.abs().amax(-1, keepdim=True).float()


def length(tokens: Tensor) -> Tensor:
    """Each token's Euclidean length."""
    return (tokens.float() * tokens.float()).sum(-1, keepdim=True).sqrt()


def bound_of_linear(input_length: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A bound on each token's outputs that needn't read them: no dot product passes its vectors' lengths.

    It is about ten times too large, which costs three of FP8's fifteen octaves and none of its precision.
    """
    bound: Tensor = input_length * ops.longest_row.default(weight) * ROUNDING
    return bound if bias is None else bound + bias.abs().max()


def linear(quantized: Tensor, scale: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer on quantized tokens.

    Each token has its own scale, so a huge one can't flush the rest, nor one job's values round another's.
    The scale goes back on after the product, which lets that be cuBLAS's fastest kind.
    """
    product: Tensor = ops.linear_fp8.default(quantized, weight) * scale
    return product if bias is None else product + bias


@dataclass(eq=False)
class _WeightCopy:
    matrix: Tensor
    one: Tensor
    scale: Tensor
    longest_row: Tensor
    filler: Tensor | None = None
    """The memory behind its stand-in, if it has one."""


_copies: WeakKeyDictionary[torch.UntypedStorage, dict[int, _WeightCopy]] = WeakKeyDictionary()
"""By a weight's storage and its offset there. Each is made at its first use, and goes with the storage."""
_fillers: WeakValueDictionary[tuple[int, torch.dtype, torch.device], Tensor] = WeakValueDictionary()
_watchers: list[set[_WeightCopy]] = []


def _copy_of(weight: Tensor) -> _WeightCopy:
    copies = _copies.setdefault(weight.untyped_storage(), {})
    offset = int(weight.storage_offset())
    if offset not in copies:
        copies[offset] = _make_copy(weight)
    return copies[offset]


def _make_copy(weight: Tensor) -> _WeightCopy:
    """It reads the weight few times, since a streamed one is quantized for every call."""
    scale = vector_norm(weight, torch.inf).float().clamp_min(TINY) / FP8_MAX
    longest_row = vector_norm(weight, dim=1, dtype=torch.float32).max()
    wide = weight / scale.view(1, 1)  # a divisor with dimensions widens the quotient to its own dtype
    matrix = wide.to(FP8, memory_format=torch.contiguous_format).T
    return _WeightCopy(matrix, torch.ones_like(scale), scale, longest_row)


@contextmanager
def watching_reads() -> Iterator[Callable[[Tensor], bool]]:
    """Gives a test of whether the whole of a weight was multiplied in FP8 while this was open."""
    read: set[_WeightCopy] = set()

    def was_read(weight: Tensor) -> bool:
        if not read or type(weight) is not torch.nn.Parameter:
            return False
        copy = _copies.get(weight.untyped_storage(), {}).get(int(weight.storage_offset()))
        return copy is not None and copy in read and copy.matrix.numel() == weight.numel()

    _watchers.append(read)
    try:
        yield was_read
    finally:
        _watchers.pop()


def stand_in(weight: Tensor) -> Tensor:
    """A tensor that FP8 code takes for the weight, which can then be freed.

    It has the weight's shape and dtype, so the same compiled code runs. Its values are NaN, in memory
    that all stand-ins of its size share.
    """
    kind = (weight.numel(), weight.dtype, weight.device)
    filler = _fillers.get(kind)
    if filler is None:
        filler = _fillers[kind] = weight.new_full([weight.numel()], torch.nan)
    # DLPack gives the same memory a storage of its own, by which the copy is found.
    tensor = from_dlpack(filler).as_strided(weight.shape, weight.stride())
    _copies[tensor.untyped_storage()] = {0: replace(_copy_of(weight), filler=filler)}
    return tensor


def forget_copy(weight: Tensor) -> None:
    """Drop the FP8 copy of a weight that has changed in place."""
    _copies.pop(weight.untyped_storage(), None)


def bytes_of_copies(models: Iterable[torch.nn.Module]) -> int:
    return sum(weight.numel() for model in models for weight in model.parameters())


@custom_op("farm::linear_fp8", mutates_args=())
def linear_fp8(inputs: Tensor, weight: Tensor) -> Tensor:
    """FP8 inputs times the FP8 copy of a weight."""
    copy = _copy_of(weight)
    for read in _watchers:
        read.add(copy)
    product = torch._scaled_mm(
        inputs.contiguous().view(-1, inputs.shape[-1]),  # cuBLAS takes only row-major tokens
        copy.matrix,
        copy.one,
        copy.scale,
        out_dtype=torch.bfloat16,
        use_fast_accum=True,
    )
    return product.view(*inputs.shape[:-1], -1)


@linear_fp8.register_fake
def _(inputs: Tensor, weight: Tensor) -> Tensor:
    return inputs.new_empty((*inputs.shape[:-1], weight.shape[0]), dtype=torch.bfloat16)


@custom_op("farm::longest_row", mutates_args=())
def longest_row(weight: Tensor) -> Tensor:
    return _copy_of(weight).longest_row.clone()


@longest_row.register_fake
def _(weight: Tensor) -> Tensor:
    return weight.new_empty((), dtype=torch.float32)
