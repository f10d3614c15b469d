"""Decodes latents by a recipe: with a half-precision, channels-last, compiled copy of the VAE, or in tiles."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from farm_worker import blame
from farm_worker.calls.device import raise_if_device_error
from farm_worker.calls.job_thread import on_loop_thread
from farm_worker.speed import wan
from farm_worker.speed.fallback import Fallback
from farm_worker.speed.recipe import STOCK, Recipe
from farm_worker.speed.regions import SPEED_ERRORS, Regions, blocks_of

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
COMPILED = Recipe(compiled=True)


class Decoder:
    def __init__(self, vae: Any, half_dtype: torch.dtype, note: Callable[[str], None]) -> None:
        self._vae = vae
        self._half_dtype = half_dtype
        self._note = note
        self._half_vae: Any = None
        self._half_regions = Regions([])
        self._half_overflows = False
        self._halving = Fallback(note)
        self._compiling = Fallback(note)
        self._noted_tiling = False

    def stand_in(self, recipe: Recipe) -> Any:
        """The VAE for a job's copy of the pipeline. Only its decoding differs."""
        vae = copy.copy(self._vae)
        differs = recipe.half_vae or recipe.tiled_decode or recipe.sliced_decode or recipe.tiles_if_needed
        decode = partial(self._decode, recipe) if differs else self._vae.decode
        vars(vae)["decode"] = partial(on_loop_thread, decode)
        vars(vae)["encode"] = partial(on_loop_thread, self._vae.encode)
        return vae

    def release(self) -> None:
        self._half_vae = None
        self._half_regions = Regions([])

    def _decode(self, recipe: Recipe, /, latents: Tensor, *args: Any, **kwargs: Any) -> Any:
        def in_full() -> Any:
            return self._decode_whole_or_tiled(self._vae, recipe, (latents, *args), kwargs)

        layout = (latents.shape, latents.dtype)
        if not recipe.half_vae or self._half_overflows or not self._halving.allows(layout):
            return in_full()
        compiled = recipe.compiled_vae and self._compiling.allows(layout)
        fallback = self._compiling if compiled else self._halving

        def in_half(values: Tensor) -> Any:
            halved = pytree.tree_map_only(Tensor, self._halve, ((values, *args), kwargs))
            return self._decode_whole_or_tiled(
                self._get_half_vae(compiled=compiled),
                recipe,
                *halved,
            )

        try:
            output = in_half(latents)
        except SPEED_ERRORS as error:
            raise_if_device_error(error)
            output = in_full()  # if this raises too, the fault was the job's
            how = "uncompiled" if compiled else "in the model's own precision"
            cause = blame.describe(error)
            fallback.failed(
                layout,
                f"Some latents are decoded {how}, since the quicker way failed. {cause}",
            )
            return output
        fallback.worked(layout)
        if _is_finite(output):
            return pytree.tree_map_only(Tensor, lambda leaf: leaf.to(latents.dtype), output)
        del output
        # The job's own latents may be what is too large. Only noise of the engine's own speaks for
        # other jobs.
        if latents.isfinite().all() and not _is_finite(in_half(_noise_like(latents))):
            self._half_overflows = True
            self.release()
            self._note("Decoding in the model's own precision, since half precision overflowed.")
        return in_full()

    def _halve(self, tensor: Tensor) -> Tensor:
        if tensor.ndim < 2:
            return tensor
        return tensor.to(self._half_dtype, memory_format=_layout_for(tensor))

    def _get_half_vae(self, *, compiled: bool) -> Any:
        if self._half_vae is None:
            half_vae = copy.deepcopy(self._vae)
            for weight in chain(half_vae.parameters(), half_vae.buffers()):
                if weight.is_floating_point():
                    weight.data = weight.data.to(
                        self._half_dtype,
                        memory_format=_layout_for(weight),
                    )
            wan.spare_copies(half_vae)
            if hasattr(half_vae, "decoder"):
                self._half_regions = Regions(blocks_of(half_vae.decoder))
            self._half_vae = half_vae
        self._half_regions.use(COMPILED if compiled else STOCK)
        return self._half_vae

    def _decode_whole_or_tiled(
        self,
        vae: Any,
        recipe: Recipe,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Tiles after running out of memory save the job another attempt.

        The next decode starts whole again.
        """
        tiled = recipe.tiled_decode or getattr(self._vae, "use_tiling", False)
        try:
            return _private_copy(vae, tiled=tiled, sliced=recipe.sliced_decode).decode(
                *args,
                **kwargs,
            )
        except torch.OutOfMemoryError:
            if tiled or not recipe.tiles_if_needed or not hasattr(vae, "use_tiling"):
                raise
        output = _private_copy(vae, tiled=True, sliced=recipe.sliced_decode).decode(*args, **kwargs)
        if not self._noted_tiling:
            self._noted_tiling = True
            self._note(
                f"Latents of {list(args[0].shape)} were decoded in tiles, since they didn't fit whole.",
            )
        return output


def _private_copy(vae: Any, *, tiled: bool, sliced: bool) -> Any:
    """It shares the weights. Whatever a decode leaves on it goes with it."""
    private = copy.copy(vae)
    if hasattr(vae, "use_tiling"):
        vars(private)["use_tiling"] = tiled
    if sliced:
        vars(private)["use_slicing"] = True
    return private


def _layout_for(tensor: Tensor) -> torch.memory_format:
    return CHANNELS_LAST.get(tensor.ndim, torch.preserve_format)


def _is_finite(output: Any) -> bool:
    return all(leaf.sum(dtype=torch.float32).isfinite() for leaf in pytree.tree_leaves(output))


def _noise_like(latents: Tensor) -> Tensor:
    return torch.randn(latents.shape, generator=torch.Generator().manual_seed(0)).to(latents)
