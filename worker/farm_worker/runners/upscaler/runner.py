"""The runner that upscales a picture, or a window of a video frame by frame."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from farm.spec.card import Options
from farm.spec.filters import filter_card
from farm_worker.calls.job_thread import on_loop_thread
from farm_worker.calls.steps import Steps
from farm_worker.protocol import Snapshot
from farm_worker.runners.runner import InvalidModel, Output, Pixels, Runner, Sample, WindowRequest
from farm_worker.runners.upscaler.network import read_network
from farm_worker.runners.upscaler.tiles import in_tiles
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.recipe_book import Traits

TILE_SIDES = {"cuda": 1024, "cpu": 256}
"""The first to try. A GPU says when it runs out of memory, and a host only swaps."""
SMALLEST_TILE_SIDE = 64
SAMPLE_SIDE = 32


class Upscaler(Runner):
    def __init__(self, snapshot: Snapshot, options: Options, device: torch.device, note: Callable[[str], None]) -> None:
        if snapshot.file is None or snapshot.file.suffix != ".safetensors":
            raise InvalidModel("An upscaler is one .safetensors file. Give that as the source.")
        self.options = options
        self.denoisers = {}
        self._device = device
        self._network = read_network(snapshot.file)
        self._dtype: torch.dtype = getattr(torch, options.dtype or "float32")
        supported = {torch.float16: self._network.supports_half, torch.bfloat16: self._network.supports_bfloat16}
        if not supported.get(self._dtype, True):
            raise InvalidModel(
                f"dtype: {self._network.architecture.name} doesn't work in {options.dtype}. Leave it out."
            )
        self._network.to(self._dtype)
        self.card = filter_card(snapshot.revision, pipeline=self._network.architecture.name, scale=self._network.scale)
        self.traits = Traits(weights_bytes=sum(weight.nbytes for weight in self._network.model.parameters()))
        self.library_versions = []

    def render(self, window: WindowRequest, recipe: Recipe, steps: Steps) -> Output:
        (path,) = window.inputs.values()
        assert window.width
        assert window.height
        return self._upscale_all(np.load(path, mmap_mode="r"), (window.height, window.width), steps)

    def render_sample(self, sample: Sample, recipe: Recipe, steps: Steps) -> Output:
        noise = np.random.default_rng(sample.seed).integers(256, size=(1, SAMPLE_SIDE, SAMPLE_SIDE, 3), dtype=np.uint8)
        side = SAMPLE_SIDE * self._network.scale
        return self._upscale_all(noise, (side, side), steps)

    def settings_of(self, window: WindowRequest) -> Mapping[str, Any]:
        return {"width": window.width, "height": window.height}

    def move_to_device(self) -> None:
        self._network.to(self._device)

    def move_to_host(self) -> None:
        self._network.to("cpu")

    def _upscale_all(self, pixels: Pixels, size: tuple[int, int], steps: Steps) -> Output:
        frames = torch.empty(len(pixels), 3, *size, device=self._device)
        tile_side = TILE_SIDES[self._device.type]
        steps.begin(len(pixels))
        for number, source in enumerate(pixels):
            frame = (torch.tensor(source, device=self._device).permute(2, 0, 1)[None] / 255).to(self._dtype)
            upscaled, tile_side = self._upscale(frame, tile_side)
            frames[number] = _resized(upscaled.float(), size)[0]
            steps.advance()
        return Output(frames=frames)

    def _upscale(self, frame: Tensor, tile_side: int) -> tuple[Tensor, int]:
        """Halve the tiles until they fit, and return the side that did too. A job can be stopped between tiles."""
        network = partial(on_loop_thread, self._network)
        if self._network.tiling.name == "INTERNAL":
            return network(frame), tile_side
        while tile_side > SMALLEST_TILE_SIDE:
            try:
                return in_tiles(network, frame, self._network.scale, tile_side), tile_side
            except torch.OutOfMemoryError:
                tile_side //= 2
        return in_tiles(network, frame, self._network.scale, tile_side), tile_side


def _resized(frame: Tensor, size: tuple[int, int]) -> Tensor:
    if frame.shape[2:] == size:
        return frame
    resized: Tensor = functional.interpolate(frame, size, mode="bicubic", antialias=True)
    return resized.clamp_(0, 1)
