"""Tells apart what can go wrong in a render, since each has another remedy."""

import psutil
import torch

from farm_worker import blame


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


def raise_if_the_devices(error: BaseException) -> None:
    """No other way of doing the same work is a remedy for these."""
    if blame.is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
        raise error


describe = blame.describe
