"""Chooses the engine's device.

This must run before diffusers is imported, since that may start CUDA.
"""

import os

import torch

from farm.spec.errors import SetupError
from farm_worker.protocol import Configure, Hello


def choose_device(settings: Configure) -> tuple[torch.device, Hello]:
    count = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if count == 0:
        if settings.device == "cuda":
            raise SetupError(
                "FARM_DEVICE is cuda, but torch sees no GPU. Check the driver, and that torch has CUDA.",
            )
        return torch.device("cpu"), Hello("cpu", 0)
    # The current device is a property of each thread, so the process is shown only one.
    index = settings.gpu % count
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    gpu = torch.cuda.get_device_properties(0)
    return torch.device("cuda", 0), Hello(gpu.name, gpu.total_memory // 2**20)
