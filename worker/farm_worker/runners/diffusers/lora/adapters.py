"""Puts LoRAs into a pipeline while jobs want them, and takes them out again with nothing left behind."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from farm.spec.errors import InvalidRequest
from farm_worker.calls.device import free_bytes
from farm_worker.protocol import LoraFile
from farm_worker.runners.diffusers.load import Pipeline, denoisers, has_experts, modules
from farm_worker.runners.diffusers.lora.branches import BranchPlan, can_branch, common_rank, make_branch
from farm_worker.runners.diffusers.lora.changes import Change, changes_of
from farm_worker.runners.diffusers.lora.fitting import Patch, fit
from farm_worker.runners.diffusers.lora.rounding import add_keeping_strength
from farm_worker.runners.diffusers.lora.targets import Targets

KEPT = 16
"""How many LoRAs stay in host memory, beside the pinned ones."""
HEADROOM_BYTES = 16 * 2**30
"""With less than this free on the device, the weights that a merge overwrites are kept on the host."""
HOST = torch.device("cpu")
OnChange = Callable[[Tensor], None]


class _Kept(NamedTuple):
    patches: list[Patch]
    pinned: bool


class _Plan(NamedTuple):
    merges: dict[Tensor, list[Change]]
    """By parameter, so that each is rounded once."""
    branches: list[BranchPlan]


class Adapters:
    def __init__(self, pipeline: Pipeline, device: torch.device) -> None:
        self._pipeline = pipeline
        self._device = device
        self._components = modules(pipeline)
        self._denoisers = list(denoisers(pipeline))
        self._targets = Targets(self._components)
        self._kept: OrderedDict[tuple[str, str | None], _Kept] = OrderedDict()
        self._undo = ExitStack()

    def bind(self, files: Sequence[LoraFile]) -> None:
        """Make LoRAs part of the model for good. It must still be on the host."""
        plan = self._plan([(self._read(file), file.scale) for file in files], merge=True)
        for weight, changes in plan.merges.items():
            self._merge(weight, changes)
        for branch in plan.branches:
            self._put_branch(branch, HOST, fair_rounding=True)

    def apply(
        self, files: Sequence[LoraFile], on_change: OnChange, *, merge: bool, fair_rounding: bool = False
    ) -> None:
        """Put in all the files, or none. Merged into the denoisers' weights, a LoRA costs a call nothing.

        `on_change` is told of each weight that changes in place, now and at `remove`.
        """
        if len({(file.sha256, file.expert) for file in files}) < len(files):
            raise InvalidRequest("loras: Two of them are the same file. Name it once, with the scales added up.")
        plan = self._plan([(self._patches_of(file), file.scale) for file in files], merge=merge)
        has_room = free_bytes(self._device) > HEADROOM_BYTES + sum(weight.nbytes for weight in plan.merges)
        try:
            for weight, changes in plan.merges.items():
                # Subtracting the LoRA again would leave its rounding behind.
                backup = weight.data.to(weight.device if has_room else HOST, copy=True)
                self._undo.callback(_restore, weight, backup, on_change)
                self._merge(weight, changes)
                on_change(weight)
            for branch in plan.branches:
                self._undo.callback(self._put_branch(branch, self._device, fair_rounding=fair_rounding))
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        self._undo.close()

    def _plan(self, scaled_files: list[tuple[list[Patch], float]], *, merge: bool) -> _Plan:
        """A quantized weight can't take a merge, and only a plain LoRA is cheap to compute beside its layer."""
        plan = _Plan({}, [])
        for patches, scale in scaled_files:
            rank = common_rank(patch.update for patch in patches)
            changes = [each for patch in patches for each in changes_of(patch, scale, self._device)]
            for target, change in changes:
                wants_merge = merge and target.component in self._denoisers
                if target.is_quantized or (can_branch(target, change) and not wants_merge):
                    plan.branches.append(BranchPlan(target, change, rank))
                else:
                    plan.merges.setdefault(target.parameter, []).append(change)
        return plan

    def _merge(self, weight: Tensor, changes: list[Change]) -> None:
        """It is computed on the device, wherever the weight is. `changes` is emptied, which frees their tensors."""
        values = weight.data.to(self._device)
        total = changes.pop().to(self._device)(values)
        while changes:
            total += changes.pop().to(self._device)(values)
        weight.data.copy_(add_keeping_strength(values, total))

    def _put_branch(self, plan: BranchPlan, device: torch.device, *, fair_rounding: bool) -> Callable[[], None]:
        """Returns the way to take it out again."""
        component = self._components[plan.target.component]
        path = plan.target.path
        layer = component.get_submodule(path)
        component.set_submodule(path, make_branch(layer, plan, device, fair_rounding=fair_rounding))
        return partial(component.set_submodule, path, layer)

    def _patches_of(self, file: LoraFile) -> list[Patch]:
        key = (file.sha256, file.expert)
        patches = self._kept.pop(key).patches if key in self._kept else self._read(file)
        self._kept[key] = _Kept(patches, file.pinned)
        unpinned = [key for key, kept in self._kept.items() if not kept.pinned]
        for oldest in unpinned[:-KEPT]:
            del self._kept[oldest]
        return patches

    def _read(self, file: LoraFile) -> list[Patch]:
        return fit(file, self._pipeline, self._targets, self._denoiser_for(file))

    def _denoiser_for(self, file: LoraFile) -> str:
        if has_experts(self._pipeline):
            if file.expert is None:
                raise InvalidRequest(f"loras: This model has two experts. Say which {file.name} is for, as `expert`.")
            return "transformer_2" if file.expert == "low" else "transformer"
        if file.expert or not self._denoisers:
            raise InvalidRequest(f"loras: {file.name} is for a denoiser that this model doesn't have.")
        return next((name for name in ("transformer", "unet") if name in self._denoisers), self._denoisers[0])


def _restore(weight: Tensor, backup: Tensor, on_change: OnChange) -> None:
    weight.data.copy_(backup)
    on_change(weight)
