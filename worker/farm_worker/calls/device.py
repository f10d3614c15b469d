"""The device that calls run on: waiting for it, measuring its memory, and knowing its own errors."""

import gc

import psutil
import torch

from farm.host import ram
from farm_worker import blame

AMPERE = (8, 0)
AMD_WITHOUT_BFLOAT16 = ("gfx8", "gfx900", "gfx906", "gfx10")
"""Vega, RDNA 2 and what came before them."""


def nvidia_capability(device: torch.device) -> tuple[int, int]:
    """An NVIDIA GPU's compute capability, and (0, 0) for any other device.

    Torch's builds for AMD answer as CUDA, with numbers of their own: an MI300's (9, 4) would pass for Hopper.
    """
    if device.type != "cuda" or torch.version.hip:
        return 0, 0
    return torch.cuda.get_device_capability(device)


def half_dtype(device: torch.device) -> torch.dtype:
    """The 16-bit type that a GPU computes in: bfloat16 if it can, and otherwise float16.

    Before Ampere, torch has no efficient attention in bfloat16, and falls back on a tokens by tokens matrix.
    """
    if device.type != "cuda":
        return torch.bfloat16
    if torch.version.hip:
        is_old = torch.cuda.get_device_properties(device).gcnArchName.startswith(AMD_WITHOUT_BFLOAT16)
    else:
        is_old = nvidia_capability(device) < AMPERE
    return torch.float16 if is_old else torch.bfloat16


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wait_for_stream(device: torch.device) -> None:
    """Wait for the jobs' own work, but not for a call that runs beside it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate, counting what its allocator holds idle, within any cap."""
    if device.type != "cuda":
        return ram.available_bytes()
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)


def capacity_bytes(device: torch.device) -> int:
    """What this process could allocate if it let go of everything."""
    if device.type != "cuda":
        return free_bytes(device)
    return free_bytes(device) + torch.cuda.memory_allocated(device)


def used_bytes(device: torch.device) -> int:
    """What this process holds on the device. On a CPU, that is the process's size."""
    if device.type != "cuda":
        return int(psutil.Process().memory_info().rss)
    return torch.cuda.memory_reserved(device)


def peak_bytes(device: torch.device) -> int:
    """The most that was allocated at once. On a CPU, it is the process's size just now."""
    if device.type != "cuda":
        return used_bytes(device)
    return torch.cuda.max_memory_allocated(device)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def raise_if_fatal(error: BaseException, device: torch.device) -> None:
    """Raise after a CUDA fault, since nothing in the process can be trusted then.

    A sticky fault may hide behind another error, but it fails any later call too.
    """
    if isinstance(error, torch.AcceleratorError):
        raise error
    synchronize(device)


def raise_if_device_error(error: BaseException) -> None:
    """Raise an error for which no other way of doing the same work is a remedy."""
    if blame.is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
        raise error


def find_arithmetic_fault(device: torch.device) -> str | None:
    """Compare a product of small integers, which every precision gives exactly, with integer arithmetic."""
    matrix = torch.randint(-4, 5, (128, 128), generator=torch.Generator().manual_seed(0))
    on_device = matrix.to(device, torch.float32)
    if torch.equal((on_device @ on_device).cpu(), (matrix @ matrix).float()):
        return None
    return "The device multiplied two matrices wrongly. Check the driver and the card."
