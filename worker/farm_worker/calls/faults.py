"""Tells apart what can go wrong in a render, since each has another remedy."""

import errno

import psutil
import torch

from farm.spec.errors import FarmError
from farm.spec.job import Failure
from farm_worker.protocol import Ending


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wait_for_stream(device: torch.device) -> None:
    """For the jobs' own work, but not for a call that runs beside it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate, with what its allocator holds idle, within any cap put on it."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)


def capacity(device: torch.device) -> int:
    """What this process could allocate if it let go of everything."""
    return free_bytes(device) + (torch.cuda.memory_allocated(device) if device.type == "cuda" else 0)


def used_bytes(device: torch.device) -> int:
    """On a CPU, the process's size."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else int(psutil.Process().memory_info().rss)


def raise_if_fatal(error: BaseException, device: torch.device) -> None:
    """After a CUDA fault nothing in the process can be trusted. One that is sticky also fails any later call."""
    if isinstance(error, torch.AcceleratorError):
        raise error
    synchronize(device)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def raise_if_the_devices(error: BaseException) -> None:
    """No other way of doing the same work is a remedy for these."""
    if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
        raise error


def describe(error: BaseException) -> str:
    """Fit for a job's record: short, and storable."""
    text = error.message if isinstance(error, FarmError) else f"{type(error).__name__}: {error}"
    return " ".join(text.replace("\x00", "").split())[:600].encode(errors="replace").decode()


def classify(error: BaseException, denoised: bool) -> tuple[Ending, Failure]:
    """`denoised`: whether the job got as far as a denoiser call. Pipelines check their arguments before that."""
    if isinstance(error, FarmError):
        return "failed", Failure(code=error.code, message=error.message)
    if is_out_of_memory(error):
        return "out_of_memory", Failure(code="out_of_memory", message="The job ran out of memory.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE):
        return "unfit", Failure(code="worker_unfit", message=describe(error))
    if isinstance(error, ValueError | TypeError | AssertionError) and not denoised:
        return "failed", Failure(code="invalid_request", message=f"The pipeline refused it. {describe(error)}")
    return "errored", Failure(code="render_failed", message=describe(error))
