"""The arithmetic of each kind of adapter: how one layer's tensors make a change to its weight and its bias."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Strength = Callable[[int], float]
"""Gives alpha over a rank."""


@dataclass(frozen=True)
class Dora:
    """The lengths to which a DoRA scales the changed weight."""

    lengths: Tensor
    axis: Literal[0, 1]
    """0: there is one for each output. 1: for each input, as LyCORIS once had it."""
    scales_result: bool
    """A job's scale applies to the whole change, as in ComfyUI. In PEFT it applies to the product alone."""


@dataclass(frozen=True)
class Update:
    """A change to one parameter, which is `combine(*factors) * strength`."""

    parameter: Literal["weight", "bias"]
    combine: Callable[..., Tensor]
    factors: tuple[Tensor, ...]
    strength: float = 1.0
    dora: Dora | None = None

    @property
    def is_plain_lora(self) -> bool:
        return self.combine is product and self.dora is None

    def shape(self) -> torch.Size:
        """Raises RuntimeError if the factors don't go together."""
        return self.combine(*(factor.to("meta", torch.float32) for factor in self.factors)).shape


def product(up: Tensor, down: Tensor) -> Tensor:
    return up.flatten(1) @ down.flatten(1)


def kronecker(left: Tensor, right: Tensor) -> Tensor:
    return torch.kron(left.contiguous(), right.flatten(1).contiguous())


def hadamard(up_1: Tensor, down_1: Tensor, up_2: Tensor, down_2: Tensor) -> Tensor:
    return product(up_1, down_1) * product(up_2, down_2)


def as_given(difference: Tensor) -> Tensor:
    return difference


def take_updates(tensors: Tensors, strength: Strength) -> list[Update]:
    """Make a layer's updates, and remove from `tensors` those that went into them.

    Raises KeyError for a role that is needed and missing.
    """
    updates = []
    if "up" in tensors or "down" in tensors:
        updates += _take_lora(tensors, strength)
    if "embedding_up" in tensors:
        up = tensors.pop("embedding_up")
        down = tensors.pop("embedding_down")
        updates.append(Update("weight", product, (down.T, up.T), strength(len(down))))
    if any(role.startswith("lokr_") for role in tensors):
        updates.append(_take_lokr(tensors, strength))
    if any(role.startswith("hada_") for role in tensors):
        updates.append(_take_loha(tensors, strength))
    if updates and (dora := _take_dora(tensors)):
        updates[0] = replace(updates[0], dora=dora)
    if "diff" in tensors:
        updates.append(Update("weight", as_given, (tensors.pop("diff"),)))
    if "diff_b" in tensors:
        updates.append(Update("bias", as_given, (tensors.pop("diff_b"),)))
    if updates:
        tensors.pop("alpha", None)
    return updates


def _take_lora(tensors: Tensors, strength: Strength) -> list[Update]:
    up = tensors.pop("up")
    down = tensors.pop("down")
    factor = strength(len(down))
    if "mid" in tensors:
        down = _with_core(tensors.pop("mid"), down)
    updates = [Update("weight", product, (up, down), factor)]
    if "up_bias" in tensors:
        updates.append(Update("bias", as_given, (tensors.pop("up_bias"),), factor))
    return updates


def _take_lokr(tensors: Tensors, strength: Strength) -> Update:
    """LyCORIS applies alpha only if one of the two matrices is itself a product."""
    factor = 1.0
    matrices = []
    for number in (1, 2):
        if f"lokr_w{number}" in tensors:
            matrices.append(tensors.pop(f"lokr_w{number}"))
        else:
            up, down = _take_pair(tensors, f"lokr_w{number}", core_role=f"lokr_t{number}")
            matrices.append(product(up.float(), down.float()))
            factor = strength(len(down))
    return Update("weight", kronecker, tuple(matrices), factor)


def _take_loha(tensors: Tensors, strength: Strength) -> Update:
    up_1, down_1 = _take_pair(tensors, "hada_w1", core_role="hada_t1")
    up_2, down_2 = _take_pair(tensors, "hada_w2", core_role="hada_t2")
    return Update("weight", hadamard, (up_1, down_1, up_2, down_2), strength(len(down_1)))


def _take_pair(tensors: Tensors, role: str, core_role: str) -> tuple[Tensor, Tensor]:
    """Two of LyCORIS's factors, as up and down. Beside a core, it stores the first one transposed."""
    up = tensors.pop(f"{role}_a")
    down = tensors.pop(f"{role}_b")
    if core_role in tensors:
        return up.T, _with_core(tensors.pop(core_role), down)
    return up, down


def _with_core(core: Tensor, down: Tensor) -> Tensor:
    """Fold the core of a convolution's Tucker decomposition into its down factor."""
    return torch.einsum("ij...,jk->ik...", core.float(), down.flatten(1).float())


def _take_dora(tensors: Tensors) -> Dora | None:
    if "magnitude" in tensors:
        return Dora(tensors.pop("magnitude").flatten(), axis=0, scales_result=False)
    if "dora_scale" in tensors:
        lengths = tensors.pop("dora_scale")
        is_for_inputs = lengths.ndim > 1 and lengths.shape[1] > 1
        return Dora(lengths.flatten(), axis=1 if is_for_inputs else 0, scales_result=True)
    return None
