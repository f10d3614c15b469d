"""Puts a model's denoisers into the form that a quality calls for, and runs calls on them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from farm.spec.request import Quality
from farm_worker import blame
from farm_worker.calls import faults
from farm_worker.calls.seam import Call
from farm_worker.speed import kernels, wan
from farm_worker.speed.echo import first_attention
from farm_worker.speed.graphs import Graphs
from farm_worker.speed.means import Means
from farm_worker.speed.regions import SPEED_ERRORS, Regions, blocks_of
from farm_worker.speed.rewrites import Kernels

FP8_HEADROOM_BYTES = 8 * 2**30


class Accelerator:
    def __init__(
        self, denoisers: dict[str, Any], means: Means, device: torch.device, note: Callable[[str], None]
    ) -> None:
        self._models, self._means, self._device, self._note = list(denoisers.values()), means, device, note
        self._regions = Regions(block for model in self._models for block in blocks_of(model))
        self.compiled = means.compile and bool(self._regions.blocks)
        if means.compile and not self.compiled:
            note("Running uncompiled: this model declares no repeated blocks.")
        # A LoRA can't be merged into quantized weights, and a graph would not see its layers come and go.
        self._quantized = any(getattr(model, "hf_quantizer", None) for model in self._models)
        self._quality: Quality = "exact"
        self._forms: list[tuple[Tensor, Tensor, Tensor]] | None = None
        self._graphs: dict[Quality, Graphs] = {}
        self._fp8: bool | None = None

    def use(self, quality: Quality) -> None:
        """`exact` is the model as it was loaded."""
        self._quality, stock = quality, quality == "exact"
        allowed = self._means.kernels
        fp8 = quality == "fast" and not self._quantized and self._room_for_fp8()
        chosen = allowed if fp8 else Kernels(allowed.flash)
        self._regions.use(chosen if self.compiled and not stock else None)
        if self._forms is None and not stock and self.compiled and self._means.steady:
            self._forms = [form for model in self._models for form in _quicker_forms(model)]
        for tensor, as_loaded, quicker in self._forms or []:
            tensor.data = as_loaded if stock else quicker
        for model in self._models if self._means.attention else []:
            model.reset_attention_backend() if stock else model.set_attention_backend(self._means.attention)

    def release(self) -> None:
        """Let go of all that it holds on the device."""
        self.use("exact")
        self._forms, self._graphs, self._fp8 = None, {}, None
        first_attention.forget()

    def weight_changed(self, weight: Tensor) -> None:
        kernels.forget_fp8(weight)
        self._graphs.pop("fast", None)

    def launch(self, call: Call, short: bool) -> Callable[[], Any]:
        """Returns the way to get its output."""
        if self.compiled and self._quality != "exact":
            try:
                return self._launch_compiled(wan.without_repeats(call), short)
            except SPEED_ERRORS as error:
                faults.raise_if_the_devices(error)
                cause = blame.describe(error)
            self._regions.use(None)
            try:
                output = call.run()
            except Exception:  # the fault was the job's, so the compiler stays on
                self.use(self._quality)
                raise
            self.compiled = False
            self._note(f"Running uncompiled, since compiling failed. {cause}")
        else:
            output = call.run()
        return lambda: output

    def _launch_compiled(self, call: Call, short: bool) -> Callable[[], Any]:
        first_attention.listening = not short
        if short and self._means.steady and not self._quantized:
            if self._quality not in self._graphs:
                self._graphs[self._quality] = Graphs(self._note)
            return self._graphs[self._quality].launch(call)
        output = call.run()
        return lambda: output

    def _room_for_fp8(self) -> bool:
        """Its copies are kept beside the weights, which other qualities need."""
        if self._fp8 is None:
            copies = sum(weight.numel() for model in self._models for weight in model.parameters())
            room = faults.free_bytes(self._device) > copies + FP8_HEADROOM_BYTES
            self._fp8 = room or not self._means.kernels.fp8_linear
            if not self._fp8:
                self._note("`fast` runs without FP8: there is no room for a second copy of the weights.")
        return self._fp8


def _quicker_forms(model: torch.nn.Module) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Filters in the layout that tensor cores read."""
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d) and type(module.weight) is torch.nn.Parameter:
            yield module.weight, module.weight.data, module.weight.data.to(memory_format=torch.channels_last)
