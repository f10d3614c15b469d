"""Where a pipeline's weights live, and the ways to render in less memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import psutil
import torch
from diffusers.hooks import apply_group_offloading

from farm.spec.card import Offload, Options
from farm_worker.calls.device import capacity_bytes
from farm_worker.runners.diffusers.calling import is_modular
from farm_worker.runners.diffusers.load import Pipeline, is_quantized, modules
from farm_worker.speed.recipe import Recipe

WORKING_BYTES = 6 * 2**30
WORKING_SHARE = 0.25
"""Weights must leave the smaller of these free to compute in."""


def least_offload(component_bytes: list[int], capacity: int) -> Offload:
    room = capacity - min(WORKING_BYTES, WORKING_SHARE * capacity)
    if sum(component_bytes) <= room:
        return "none"
    return "model" if max(component_bytes) <= room else "group"


class Placement:
    def __init__(self, pipeline: Pipeline, options: Options, device: torch.device) -> None:
        self._pipeline = pipeline
        self._device = device
        components = modules(pipeline)
        sizes = [_stored_bytes(component) for component in components.values()]
        self.weights_bytes = sum(sizes)
        self.offload = self._choose_offload(options, sizes)
        self.can_offload = device.type == "cuda" and self.offload == "none" and not is_modular(pipeline)
        self._whole = {name: component for name, component in components.items() if self._stays_whole(name)}
        """The components that are on the device all the time that the model is."""
        self._host_copies = self._keep_host_copies()

        if self.offload == "model":
            pipeline.enable_model_cpu_offload(device=device)
            return
        # Both other kinds go layer by layer. Accelerate's way of doing that hides the weights from
        # a LoRA.
        prefetch = self.offload == "group"
        for name in components.keys() - self._whole.keys():
            apply_group_offloading(
                components[name],
                device,
                offload_type="leaf_level",
                use_stream=prefetch,
                record_stream=prefetch,
            )

    def move_to_device(self) -> None:
        for component in self._whole.values():
            component.to(self._device)

    def move_to_host(self) -> None:
        for name, component in self._whole.items():
            copies = self._host_copies.get(name, {})
            for key, tensor in _tensors(component).items():
                if key in copies:
                    tensor.data = copies[key]
            component.to("cpu")
        if self.offload == "model":
            self._pipeline.maybe_free_model_hooks()

    @contextmanager
    def saving_memory(self, recipe: Recipe) -> Iterator[None]:
        """Tile or offload for one window.

        These change the shared model, so the job must be alone.
        """
        pipeline = self._pipeline
        vae = pipeline.components.get("vae")
        with ExitStack() as undo:
            if recipe.tiled_vae and hasattr(vae, "use_tiling") and not vae.use_tiling:
                vae.enable_tiling()
                undo.callback(vae.disable_tiling)
            if recipe.offloaded:
                undo.callback(self.move_to_device)
                undo.callback(pipeline.remove_all_hooks)
                pipeline.enable_model_cpu_offload(device=self._device)
            elif self.offload == "model":
                undo.callback(pipeline.maybe_free_model_hooks)
            if hasattr(vae, "clear_cache"):
                undo.callback(
                    vae.clear_cache,
                )  # a decode that failed half way leaves its features there
            yield

    def _choose_offload(self, options: Options, sizes: list[int]) -> Offload:
        if self._device.type != "cuda":
            return "none"
        offload = options.offload or least_offload(sizes, capacity_bytes(self._device))
        if offload == "model" and is_modular(self._pipeline):
            return "group"  # which needs nothing of the pipeline
        return offload

    def _stays_whole(self, name: str) -> bool:
        if self.offload == "none":
            return True
        return name == "vae" and self.offload != "model"

    def _keep_host_copies(self) -> dict[str, dict[str, torch.Tensor]]:
        """As loaded, weights are often only a map of their file, so keeping them makes parking free."""
        if self._device.type != "cuda" or psutil.virtual_memory().available <= self.weights_bytes:
            return {}
        return {
            name: {key: tensor.data for key, tensor in _tensors(component).items()}
            for name, component in self._whole.items()
            if not is_quantized(component)
        }


def _tensors(module: Any) -> dict[str, torch.Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _stored_bytes(module: Any) -> int:
    total = 0
    for tensor in _tensors(module).values():
        if hasattr(
            tensor,
            "__tensor_flatten__",
        ):  # a quantized weight is stored in the tensors that it wraps
            inner_names, _ = tensor.__tensor_flatten__()
            total += sum(getattr(tensor, name).nbytes for name in inner_names)
        else:
            total += tensor.nbytes
    return total
