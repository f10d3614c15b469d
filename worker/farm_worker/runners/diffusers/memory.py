"""Where a pipeline's weights live, and the ways to render in less memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import psutil
import torch
from diffusers.hooks import apply_group_offloading

from farm.spec.card import Offload, Options
from farm.spec.memory_mode import MemoryMode
from farm_worker.calls import faults
from farm_worker.runners.diffusers.calling import is_modular
from farm_worker.runners.diffusers.load import Pipeline, modules

WORKING_BYTES, WORKING_SHARE = 6 * 2**30, 0.25
"""Weights must leave the smaller of these free to compute in."""


def _tensors(module: Any) -> dict[str, torch.Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _bytes(module: Any) -> int:
    """As stored, which for a quantized weight is in the tensors that it wraps."""
    wrapped = (
        [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        if hasattr(tensor, "__tensor_flatten__")
        else [tensor]
        for tensor in _tensors(module).values()
    )
    return sum(part.nbytes for part in chain.from_iterable(wrapped))


def least_offload(sizes: list[int], capacity: int) -> Offload:
    room = capacity - min(WORKING_BYTES, WORKING_SHARE * capacity)
    return "none" if sum(sizes) <= room else "model" if max(sizes) <= room else "group"


class Placement:
    def __init__(self, pipeline: Pipeline, options: Options, device: torch.device) -> None:
        self._pipeline, self._device = pipeline, device
        parts = modules(pipeline)
        sizes = {name: _bytes(part) for name, part in parts.items()}
        self.offload: Offload = "none"
        if device.type == "cuda":
            self.offload = options.offload or least_offload(list(sizes.values()), faults.capacity(device))
        if self.offload == "model" and is_modular(pipeline):
            self.offload = "group"  # which needs nothing of the pipeline
        staying = {"none": parts.keys(), "model": set()}.get(self.offload, parts.keys() & {"vae"})
        self.weights_bytes = sum(sizes.values())
        self.on_device = False
        self._staying = {name: parts[name] for name in staying}
        # As loaded, weights are often only a map of their file, so keeping them makes parking free.
        keep = device.type == "cuda" and psutil.virtual_memory().available > self.weights_bytes
        self._on_host = {
            name: {key: tensor.data for key, tensor in _tensors(part).items()}
            for name, part in self._staying.items()
            if keep and not getattr(part, "hf_quantizer", None)
        }
        if self.offload == "model":
            pipeline.enable_model_cpu_offload(device=device)
            return
        # Both go layer by layer. Accelerate's way of doing that hides the weights from a LoRA.
        ahead = self.offload == "group"
        for name in parts.keys() - staying:
            apply_group_offloading(
                parts[name], device, offload_type="leaf_level", use_stream=ahead, record_stream=ahead
            )

    def enter(self) -> None:
        for part in self._staying.values():
            part.to(self._device)
        self.on_device = True

    def park(self) -> None:
        for name, part in self._staying.items():
            for key, tensor in _tensors(part).items() if name in self._on_host else []:
                tensor.data = self._on_host[name].get(key, tensor.data)
            part.to("cpu")
        if self.offload == "model":
            self._pipeline.maybe_free_model_hooks()
        self.on_device = False

    def offloads(self, memory_mode: MemoryMode) -> bool:
        """Whether that rung offloads a model that is otherwise whole."""
        able = self._device.type == "cuda" and not is_modular(self._pipeline)
        return able and memory_mode >= MemoryMode.OFFLOADED and self.offload == "none"

    @contextmanager
    def sparing(self, memory_mode: MemoryMode, exact: bool) -> Iterator[None]:
        """Around one pipeline call. These change the shared model, so the job must be alone, and they are undone."""
        pipeline, vae = self._pipeline, self._pipeline.components.get("vae")
        with ExitStack() as undo:
            # Tiles are blended, which `exact` can't allow.
            if memory_mode >= MemoryMode.TILED and not exact and not getattr(vae, "use_tiling", True):
                vae.enable_tiling()
                undo.callback(vae.disable_tiling)
            if self.offloads(memory_mode):
                pipeline.enable_model_cpu_offload(device=self._device)
                undo.callback(self.enter)
                undo.callback(pipeline.remove_all_hooks)
            elif self.offload == "model":
                undo.callback(pipeline.maybe_free_model_hooks)
            if hasattr(vae, "clear_cache"):
                undo.callback(vae.clear_cache)  # a decode that failed half way leaves its features there
            yield

    def peak_mb(self) -> int:
        """On a CPU, the process's size just now."""
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device) // 2**20
        return faults.used_bytes(self._device) // 2**20
