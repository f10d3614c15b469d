"""Whether a model's weights can be held on this machine, judged from what is known before its download."""

from dataclasses import dataclass
from typing import Self

from farm.host import ram
from farm.spec.card import Card, Options

USABLE_SHARE = 0.9
CONVERTED_RATIO = 1.1
"""Files that are this much larger than their loaded weights are of another dtype."""


@dataclass(frozen=True)
class Weights:
    """A model's weights once they are loaded."""

    size: int
    converted: bool
    """Loading copies them into another dtype. Otherwise they may be only a map of their files, which needs no RAM."""

    @classmethod
    def known(cls, options: Options, card: Card | None) -> Self:
        """As a worker measured them, or else as a preset states them. Their size is 0 if neither has."""
        size = card.weights_mb * 2**20 if card else 0
        if not size and options.memory and not options.quantization:
            size = round(options.memory.weights_gb * 1e9)
        return cls(size, converted=(options.download_gb or 0) * 1e9 > CONVERTED_RATIO * size)

    @classmethod
    def least(cls, options: Options, file_bytes: int) -> Self:
        """The least that files of this size can take: half, if they are in float32."""
        return cls(0 if options.quantization else file_bytes // 2, converted=True)


def fits(weights: Weights, gpu_bytes: int) -> bool:
    """Weights stay whole on the GPU, or whole in RAM while parts visit the GPU. So the two sizes don't add up."""
    return weights.size <= USABLE_SHARE * max(gpu_bytes, ram.total_bytes())


def find_shortage(weights: Weights, gpu_bytes: int) -> str | None:
    """Say why the model can't run here. Mapped weights that nearly fit can, slowly, from the disk."""
    nearly_fits = weights.size <= USABLE_SHARE * (gpu_bytes + ram.total_bytes())
    if fits(weights, gpu_bytes) or (nearly_fits and not weights.converted):
        return None
    return describe_shortage(weights, gpu_bytes)


def describe_shortage(weights: Weights, gpu_bytes: int) -> str:
    has = f"{ram.total_bytes() / 1e9:.0f} GB of RAM"
    if gpu_bytes:
        has += f" and {gpu_bytes / 1e9:.0f} GB on its GPU"
    return (
        f"Its weights take at least {weights.size / 1e9:.0f} GB, and this machine allows {has}. "
        f"Give it {weights.size / USABLE_SHARE / 1e9:.0f} GB of RAM, or use a quantized checkpoint."
    )
