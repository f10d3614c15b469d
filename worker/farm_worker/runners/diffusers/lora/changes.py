"""What a patch adds to each of its parameters, at a job's scale."""

from collections.abc import Iterator
from typing import Any

import torch
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn

from farm_worker.runners.diffusers.checkpoints.packed_linear import PackedLinear
from farm_worker.runners.diffusers.lora.fitting import Patch
from farm_worker.runners.diffusers.lora.targets import Share, Target
from farm_worker.runners.diffusers.lora.updates import Dora, Update

LEAST_LENGTH = 1e-12


class Change(nn.Module):
    """One parameter's share of an update. It is a module so that its tensors can move with a model."""

    rows: Tensor
    strength: Tensor
    gain: Tensor | None
    blend: Tensor

    def __init__(self, update: Update, share: Share, scale: float, gain: Tensor | None = None) -> None:
        super().__init__()
        self.update = update
        self.shape = share.target.shape
        scales_result = update.dora is not None and update.dora.scales_result
        # The numbers are tensors, since compiled code would compile again for each float.
        tensors = {
            "rows": share.rows,
            "strength": torch.tensor(update.strength if scales_result else update.strength * scale),
            "gain": gain,
            "blend": torch.tensor(scale if scales_result else 1.0),
        }
        tensors |= {f"factor_{number}": factor for number, factor in enumerate(update.factors)}
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def product(self) -> Tensor:
        """The change before any DoRA's scaling."""
        factors = [getattr(self, f"factor_{number}").float() for number in range(len(self.update.factors))]
        row_length = torch.Size(self.shape[1:]).numel()
        matrix = self.update.combine(*factors).reshape(-1, row_length)
        return (matrix[self.rows] * self.strength).view(self.shape)

    def forward(self, weight: Tensor | None) -> Tensor:
        """The change, in float32. Only a DoRA needs the weight."""
        if self.gain is None:
            return self.product()
        assert weight is not None
        return self.blend * (self.gain * (self.product() + weight) - weight)


def changes_of(patch: Patch, scale: float, device: torch.device) -> Iterator[tuple[Target, Change]]:
    """The changes stay on the host. A DoRA's depend on the weights as they are now, which `device` reads."""
    dora = patch.update.dora
    gains = _gains(patch, dora, scale, device) if dora else [None] * len(patch.shares)
    for share, gain in zip(patch.shares, gains, strict=True):
        yield share.target, Change(patch.update, share, scale, gain)


def linear_weight(layer: Any, device: torch.device) -> Tensor:
    """A quantized linear layer's weight, as ordinary values."""
    if isinstance(layer, PackedLinear):
        return layer.unpacked(torch.float32, device)
    weight: Tensor = dequantize_module_weight(layer)
    return weight.to(device)


def _gains(patch: Patch, dora: Dora, scale: float, device: torch.device) -> list[Any]:
    """For each share, what scales its changed weight to the DoRA's lengths."""
    squares = []
    for share in patch.shares:
        target = share.target
        weight = linear_weight(target.layer, device) if target.is_quantized else target.parameter.data.to(device)
        changed = weight + Change(patch.update, share, scale).to(device).product()
        other_axes = [axis for axis in range(changed.ndim) if axis != dora.axis]
        squares.append(changed.square().sum(other_axes, keepdim=True).cpu())

    gains = []
    for share, own_squares in zip(patch.shares, squares, strict=True):
        if dora.axis == 0:
            wanted = dora.lengths[share.rows]
            lengths = own_squares.sqrt()
        else:  # an input's column runs through all the shares
            wanted = dora.lengths
            lengths = torch.stack(squares).sum(0).sqrt()
        gains.append(wanted.float().view(lengths.shape) / lengths.clamp_min(LEAST_LENGTH))
    return gains
