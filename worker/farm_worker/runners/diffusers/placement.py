"""Where a pipeline's weights live, and the ways to render in less memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from farm.host import ram
from farm.spec.card import Offload, Options
from farm_worker.calls.device import capacity_bytes
from farm_worker.runners.diffusers.calling import is_modular
from farm_worker.runners.diffusers.load import Pipeline, denoisers, is_quantized, modules
from farm_worker.speed import fp8
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.regions import blocks_of
from farm_worker.speed.streaming import Streamer, working_bytes
from farm_worker.speed.uploader import stored_bytes

HOST = torch.device("cpu")
LARGE_LAYER_BYTES = 8 * 2**20
"""Smaller layers stay on the device. Models read some of those, such as position tables, without calling them."""
FP8_SHARE = 0.9
"""A denoiser gives up CUDA graphs to make room for FP8 only if this share of its weights suits FP8."""


def choose_offload(pipeline: Pipeline, options: Options, device: torch.device) -> Offload:
    """Stream a model unless it fits whole, with the FP8 copies that `fast` would make."""
    if device.type != "cuda":
        return "none"
    if options.offload == "model" and is_modular(pipeline):
        return "group"  # which needs nothing of the pipeline
    if options.offload:
        return options.offload
    needed = sum(map(_weights_bytes, modules(pipeline).values()))
    if options.fp8 and options.compile and fp8.runs_on(device):
        needed += fp8.bytes_of_copies(filter(_suits_fp8, denoisers(pipeline).values()))
    capacity = capacity_bytes(device)
    return "none" if needed + working_bytes(capacity) <= capacity else "group"


class Placement:
    def __init__(self, pipeline: Pipeline, options: Options, device: torch.device) -> None:
        self._pipeline = pipeline
        self._device = device
        self._components = modules(pipeline)
        self.weights_bytes = sum(map(_weights_bytes, self._components.values()))
        self.offload = choose_offload(pipeline, options, device)
        self.can_offload = device.type == "cuda" and self.offload == "none" and not is_modular(pipeline)
        self._streamer: Streamer | None = None
        self._streamed_layers: set[nn.Module] = set()
        if self.offload == "model":
            pipeline.enable_model_cpu_offload(device=device)
        elif self.offload != "none":
            self._stream(keeps=options.offload is None)
        self._host_copies = self._keep_host_copies()

    def move_to_device(self) -> None:
        if self.offload != "model":
            self._move(self._device)

    def move_to_host(self) -> None:
        if self.offload == "model":
            self._pipeline.maybe_free_model_hooks()
            return
        if self._streamer:
            self._streamer.clear()
        for name, copies in self._host_copies.items():
            for key, tensor in _tensors(self._components[name]).items():
                if key in copies:
                    tensor.data = copies[key]
        self._move(HOST)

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
            if self._streamer and recipe.whole_device:
                undo.enter_context(self._streamer.keeping_nothing())
            if recipe.offloaded:
                undo.callback(self.move_to_device)
                undo.callback(pipeline.remove_all_hooks)
                pipeline.enable_model_cpu_offload(device=self._device)
            elif self.offload == "model":
                undo.callback(pipeline.maybe_free_model_hooks)
            if hasattr(vae, "clear_cache"):
                undo.callback(vae.clear_cache)  # a decode that failed half way leaves its features there
            yield

    def _stream(self, *, keeps: bool) -> None:
        """Stream the denoisers block by block, and the other parts but the VAE layer by layer."""
        self._streamer = Streamer(self._device, keeps=keeps, reads_ahead=self.offload == "group")
        denoiser_names = denoisers(self._pipeline).keys()
        for name, component in self._components.items():
            if name == "vae":
                continue
            denoiser = component if name in denoiser_names else None
            blocks = [] if denoiser is None else list(blocks_of(denoiser).values())
            blocks = blocks or _large_layers(component)
            self._streamer.add(blocks, denoiser=denoiser)
            self._streamed_layers.update(layer for block in blocks for layer in block.modules())
            if blocks:
                _add_device_marker(component)

    def _move(self, device: torch.device) -> None:
        """Move all but the streamed weights."""
        for component in self._components.values():
            if self._streamed_layers.isdisjoint(component.modules()):
                component.to(device)
                continue
            for layer in component.modules():
                if layer not in self._streamed_layers:
                    layer._apply(lambda tensor: tensor.to(device), recurse=False)
                    continue
                for name, buffer in layer.named_buffers(recurse=False):
                    layer._buffers[name] = buffer.to(device)

    def _keep_host_copies(self) -> dict[str, dict[str, torch.Tensor]]:
        """As loaded, weights are often only a map of their file, so keeping them makes parking free."""
        if self._device.type != "cuda" or self.offload != "none":
            return {}
        if ram.available_bytes() <= self.weights_bytes:
            return {}
        return {
            name: {key: tensor.data for key, tensor in _tensors(component).items()}
            for name, component in self._components.items()
            if not is_quantized(component)
        }


def _suits_fp8(denoiser: nn.Module) -> bool:
    """Whether it is mostly wide matrices in half precision, as a large transformer is and a UNet isn't."""
    if is_quantized(denoiser):
        return False
    weights = (weight for block in blocks_of(denoiser).values() for weight in block.parameters())
    suited_bytes = sum(weight.nbytes for weight in weights if fp8.suits(weight))
    return suited_bytes >= FP8_SHARE * _weights_bytes(denoiser)


def _large_layers(component: nn.Module) -> list[nn.Module]:
    """Torch's own attention reads its projections' weights without calling them, so those are left out."""
    return [
        layer
        for layer in component.modules()
        if isinstance(layer, nn.Linear | nn.Embedding | nn.Conv2d | nn.Conv3d)
        and not isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear)
        and _weights_bytes(layer) >= LARGE_LAYER_BYTES
    ]


def _add_device_marker(component: Any) -> None:
    """Pipelines send a model's inputs to the device of its first parameter, which may be a streamed one.

    So put an empty one first.
    """
    marker = nn.Parameter(torch.empty(0, dtype=component.dtype), requires_grad=False)
    component.register_parameter("device_marker", marker)


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _weights_bytes(module: nn.Module) -> int:
    return sum(map(stored_bytes, _tensors(module).values()))
