"""Layers that add a LoRA's output to that of the model's own layer, and so leave its weight as it is."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from farm_worker.runners.diffusers.lora.changes import Change, linear_weight
from farm_worker.runners.diffusers.lora.rounding import round_fairly
from farm_worker.runners.diffusers.lora.targets import Target
from farm_worker.runners.diffusers.lora.updates import Update

RANK_STEP = 32
MOST_VALUES_AT_ONCE = 2**24
"""Uncompiled, a sum makes several float32 copies, which for a whole video would take gigabytes."""


@dataclass(frozen=True)
class BranchPlan:
    target: Target
    change: Change
    padded_rank: int


class Branch(nn.Module):
    """Stands in for a layer, which may itself be a branch."""

    strength: Tensor

    def __init__(self, base_layer: Any, strength: Tensor, *, fair_rounding: bool) -> None:
        super().__init__()
        self.register_buffer("strength", strength, persistent=False)
        self.base_layer = base_layer
        self.fair_rounding = fair_rounding

    @property
    def weight(self) -> Any:
        """Models look at this for its dtype and its device."""
        return self.base_layer.weight

    @property
    def bias(self) -> Any:
        return self.base_layer.bias

    def stock_layer(self) -> Any:
        return self.base_layer.stock_layer() if isinstance(self.base_layer, Branch) else self.base_layer

    def addition(self, inputs: Tensor) -> Tensor:
        """The LoRA's output, before `strength`."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.base_layer(inputs)
        addition = self.addition(inputs)
        if torch.compiler.is_compiling() or outputs.numel() <= MOST_VALUES_AT_ONCE:
            return self._add(outputs, addition)
        tokens = max(1, outputs.shape[-2] * MOST_VALUES_AT_ONCE // outputs.numel())
        for start in range(0, outputs.shape[-2], tokens):
            run = (..., slice(start, start + tokens), slice(None))
            outputs[run] = self._add(outputs[run], addition[run])
        return outputs

    def _add(self, outputs: Tensor, addition: Tensor) -> Tensor:
        addition = addition * self.strength.view(1)  # with an axis, it widens the product to float32
        if self.fair_rounding:
            return round_fairly(outputs + addition, outputs.dtype)
        return outputs + addition.to(outputs.dtype)


class LowRankBranch(Branch):
    """A plain LoRA. Without fair rounding, it computes what PEFT's layer does, bit for bit."""

    up: Tensor
    down: Tensor

    def __init__(self, base_layer: Any, plan: BranchPlan, *, fair_rounding: bool) -> None:
        change = plan.change
        super().__init__(base_layer, change.strength, fair_rounding=fair_rounding)
        up, down = (factor.flatten(1).to(plan.target.compute_dtype) for factor in change.update.factors)
        up = up[change.rows]
        if fair_rounding:  # padding too might change PEFT's last bits
            up = functional.pad(up, (0, plan.padded_rank - len(down)))
            down = functional.pad(down, (0, 0, 0, plan.padded_rank - len(down)))
        single_position = [1] * (len(change.shape) - 2)
        self.register_buffer("up", up.view(*up.shape, *single_position), persistent=False)
        self.register_buffer("down", down.reshape(-1, *change.shape[1:]), persistent=False)

    def addition(self, inputs: Tensor) -> Tensor:
        up = self.up.to(inputs.dtype)
        down = self.down.to(inputs.dtype)
        if down.ndim == 2:
            return functional.linear(functional.linear(inputs, down), up)
        return functional.conv2d(self.stock_layer()._conv_forward(inputs, down, None), up)


class FullRankBranch(Branch):
    """Any other kind of adapter, beside a quantized layer. Its matrix is made at each call, to save memory."""

    def __init__(self, base_layer: Any, change: Change, *, fair_rounding: bool) -> None:
        super().__init__(base_layer, torch.tensor(1.0), fair_rounding=fair_rounding)  # the change has its own
        self.change = change

    def addition(self, inputs: Tensor) -> Tensor:
        is_dora = self.change.gain is not None
        weight = linear_weight(self.stock_layer(), inputs.device) if is_dora else None
        return functional.linear(inputs, self.change(weight).to(inputs.dtype))


def can_branch(target: Target, change: Change) -> bool:
    """Whether a change to a layer that isn't quantized can be computed beside it. A subclass might ignore it."""
    if target.name != "weight" or not change.update.is_plain_lora:
        return False
    return type(target.layer) is nn.Linear or (type(target.layer) is nn.Conv2d and target.layer.groups == 1)


def common_rank(updates: Iterable[Update]) -> int:
    """The rank to which a file's layers are padded with zeros.

    A block is compiled anew for each mix of ranks, and some files have another rank in every layer.
    """
    highest = max((len(update.factors[1]) for update in updates if update.is_plain_lora), default=0)
    return RANK_STEP * math.ceil(highest / RANK_STEP)


def make_branch(layer: Any, plan: BranchPlan, device: torch.device, *, fair_rounding: bool) -> Branch:
    """A branch around the layer. Its own tensors go to `device`, and the layer's stay where they are."""
    placeholder = nn.Identity()
    branch: Branch
    if plan.change.update.is_plain_lora:
        branch = LowRankBranch(placeholder, plan, fair_rounding=fair_rounding)
    else:
        branch = FullRankBranch(placeholder, plan.change, fair_rounding=fair_rounding)
    branch.to(device)
    branch.base_layer = layer
    return branch
