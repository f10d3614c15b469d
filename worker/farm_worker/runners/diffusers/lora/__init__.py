"""LoRAs. Every tensor of a file is applied, or the file is refused with the names of those that don't fit."""

from farm_worker.runners.diffusers.lora.adapters import Adapters

__all__ = ["Adapters"]
