"""The attention kernels that compiled code may use in place of torch's own, and their start-up checks.

To add a kernel, write a module like `flash_attention.py` and list it in `KERNELS`. The recipe book, the
rewrites and `farm doctor` all read that table.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from torch import Tensor

from farm_worker import blame
from farm_worker.calls.device import raise_if_fatal
from farm_worker.speed import flash_attention
from farm_worker.speed.distance import relative_l2

KERNEL_TOLERANCE = 0.01
BACKEND_TOLERANCE = 0.1
"""Relative L2 against single precision. Some of diffusers' backends quantize."""


@dataclass(frozen=True)
class Fp8Attention:
    suits: Callable[[Tensor, Tensor], bool]
    attend: Callable[..., Tensor]
    """Takes what the kernel's own `attend` takes, and `channels`. Its `scale` is never None."""


@dataclass(frozen=True)
class AttentionKernel:
    """Attention of every query to every key.

    Its tensors are rows by tokens by heads by channels, and of one dtype.
    """

    runs_on: Callable[[torch.device], bool]
    suits: Callable[[Tensor, Tensor], bool]
    """Whether it takes such a query and key, and is faster on them.

    They have shapes and dtypes but no values.
    """
    attend: Callable[..., Tensor]
    """Takes the query, key and value, and the softmax's `scale`.

    It is traced, so a library's kernel needs a `custom_op`.
    """
    remedy: str
    """What to do if it fails its check."""
    in_fp8: Fp8Attention | None = None
    takes_key_counts: bool = False
    """`attend` also takes `key_counts`: how many of each row's first keys to use, as int32.

    Masks that only hide padding are turned into these.
    """


KERNELS = {
    "FlashAttention-3": AttentionKernel(
        runs_on=flash_attention.runs_on,
        suits=flash_attention.suits,
        attend=flash_attention.attend,
        remedy="Install a fa3-fwd that was built for this torch and CUDA.",
        in_fp8=Fp8Attention(flash_attention.suits_fp8, flash_attention.attend_in_fp8),
        takes_key_counts=True,
    ),
}
"""A model gets the first that runs on its GPU and passes its check."""


@cache
def find_kernel_fault(name: str, device: torch.device) -> str | None:
    """Why one of `KERNELS` can't be used on a GPU that it is made for, if it can't."""
    heads = _random_heads(tokens=512, channels=128).to(device, torch.bfloat16)
    wanted = torch.nn.functional.scaled_dot_product_attention(*heads.transpose(2, 3).float()).transpose(1, 2)
    query, key, value = heads
    try:
        found = KERNELS[name].attend(query, key, value, None)
    except (ImportError, OSError, RuntimeError) as error:
        return blame.describe(error)
    return _compare(found, wanted, KERNEL_TOLERANCE)


def find_backend_fault(name: str, device: torch.device) -> str | None:
    """Why one of diffusers' own backends can't be used, if it can't."""
    heads = _random_heads(tokens=256, channels=64).to(device)
    wanted = dispatch_attention_fn(*heads)
    try:
        with attention_backend(name):
            found = dispatch_attention_fn(*heads.bfloat16())
    except Exception as error:  # noqa: BLE001 - a missing package, or a kernel that refuses this device
        raise_if_fatal(error, device)
        return blame.describe(error)
    return _compare(found, wanted, BACKEND_TOLERANCE)


def _random_heads(tokens: int, channels: int) -> Tensor:
    """A query, a key and a value, of one row and two heads."""
    return torch.randn(3, 1, tokens, 2, channels, generator=torch.Generator().manual_seed(0))


def _compare(found: Tensor, wanted: Tensor, tolerance: float) -> str | None:
    error = relative_l2(found, wanted)
    return None if error < tolerance else f"Its result is {error:.0%} off."
