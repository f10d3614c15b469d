"""Chooses the engine's device.

This must run before diffusers is imported, since that may start CUDA.
"""

import os

import torch

from farm.host import compiler
from farm.spec.errors import SetupError
from farm_worker.calls import driver
from farm_worker.protocol import Configure, Hello

CPU = torch.device("cpu")


def choose_device(settings: Configure) -> tuple[torch.device, Hello]:
    count = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if count == 0:
        if settings.device == "cuda":
            raise SetupError("FARM_DEVICE is cuda, but torch sees no GPU. Check the driver, and that torch has CUDA.")
        return CPU, Hello("cpu", 0)
    _show_only(settings.gpu % count)
    if fault := driver.find_fault(0):
        if settings.device == "cuda":
            raise SetupError(fault)
        return CPU, Hello("cpu", 0, notes=(f"This worker renders on the CPU. {fault}",))
    gpu = torch.cuda.get_device_properties(0)
    return torch.device("cuda", 0), Hello(gpu.name, gpu.total_memory // 2**20, _compiler_notes(settings))


def _show_only(index: int) -> None:
    """Hide the other GPUs from this process, since the current device is a property of each thread."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)


def _compiler_notes(settings: Configure) -> tuple[str, ...]:
    if settings.compile != "off" and (fault := compiler.find_fault()):
        return (f"Models can't be compiled, so they run more slowly. {fault}",)
    return ()
