"""Decodes latents by a recipe: with a half-precision, channels-last, compiled copy of the VAE, or in tiles."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from farm_worker import blame
from farm_worker.calls.device import raise_if_device_error
from farm_worker.calls.job_thread import on_loop_thread
from farm_worker.speed.fallback import Fallback
from farm_worker.speed.half_vae import HalfVae
from farm_worker.speed.overtaking import overtake
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.regions import SPEED_ERRORS
from farm_worker.speed.replayer import Replayer
from farm_worker.speed.streaming import with_room
from farm_worker.speed.verifying.trials import Work, is_finite
from farm_worker.speed.verifying.verifier import Case, Verifier, are_plausible, size_class_of

SAMPLE_FRAMES = 3
SAMPLE_SIDE = 32
"""How much of the latents is verified on. The stock VAE would take seconds over a whole video."""


class Decoder:
    def __init__(self, vae: Any, half_dtype: torch.dtype, note: Callable[[str], None]) -> None:
        self._vae = vae
        self._half_dtype = half_dtype
        self._note = note
        self._half_vae: HalfVae | None = None
        self._replayers: dict[Recipe, Replayer] = {}
        self._fallback = Fallback(note)
        self._noted_tiling = False

    def stand_in(self, recipe: Recipe, verifier: Verifier) -> Any:
        """The VAE for a job's copy of the pipeline. Only its decoding differs."""
        vae = copy.copy(self._vae)
        differs = recipe.half_vae or recipe.tiled_decode or recipe.sliced_decode or recipe.tiles_if_needed
        stock_decode = partial(with_room, self._vae.decode)
        decode = partial(self._decode, recipe.for_decoder, verifier) if differs else stock_decode
        vars(vae)["decode"] = partial(on_loop_thread, overtake, decode)
        vars(vae)["encode"] = partial(on_loop_thread, overtake, with_room, self._vae.encode)
        return vae

    def release(self) -> None:
        self._half_vae = None
        self._replayers.clear()

    def _decode(self, recipe: Recipe, verifier: Verifier, /, latents: Tensor, *args: Any, **kwargs: Any) -> Any:
        case = Case("vae", recipe, recipe.vae_speed_ups, size_class_of(latents))
        if verifier.is_due(case, "late") and are_plausible(latents):
            try:
                verifier.verify(case, "late", self._as_work(_sample_of(latents), args, kwargs))
            except (RuntimeError, ValueError) as error:  # this VAE needs more frames, or all of a second input
                raise_if_device_error(error)
                verifier.verify(case, "late", self._as_work(latents, args, kwargs))
        return self._decode_or_fall_back(verifier.vetted(case), ((latents, *args), kwargs))

    def _as_work(self, latents: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work:
        def run_alike(recipe: Recipe, arguments: Any) -> Any:
            """If only one of two decodes were tiled for want of memory, the tiles would count as its error."""
            return self._run(recipe.without("tiles_if_needed", "cuda_graphs"), arguments)

        return Work(run_alike, ((latents, *args), kwargs), in_single_precision=False, blocks={})

    def _decode_or_fall_back(self, recipe: Recipe, arguments: Any) -> Any:
        """What was verified may still fail on another layout, or overflow on one job's latents."""
        (latents, *_), _ = arguments
        stock = recipe.without("half_vae")
        layout = (latents.shape, latents.dtype)
        if not (recipe.half_vae and self._fallback.allows(layout)):
            return self._run(stock, arguments)
        try:
            output = self._run(recipe, arguments)
        except SPEED_ERRORS as error:
            raise_if_device_error(error)
            output = self._run(stock, arguments)  # if this raises too, the fault was the job's
            cause = blame.describe(error)
            self._fallback.failed(layout, f"Some latents are decoded the stock way, since the quicker failed. {cause}")
            return output
        self._fallback.worked(layout)
        if is_finite(output):
            return output
        del output
        return self._run(stock, arguments)

    def _run(self, recipe: Recipe, arguments: Any) -> Any:
        if not recipe.half_vae:
            return self._decode_whole_or_tiled(self._vae, recipe, *arguments)
        if self._half_vae is None:
            self._half_vae = HalfVae(self._vae, self._half_dtype)
        (latents, *_), _ = arguments
        vae = self._half_vae.ready(compiled=recipe.compiled_vae)
        output = self._decode_whole_or_tiled(vae, recipe, *self._half_vae.convert(arguments))
        return pytree.tree_map_only(Tensor, lambda leaf: leaf.to(latents.dtype), output)

    def _decode_whole_or_tiled(self, vae: Any, recipe: Recipe, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Tiles after running out of memory save the job another attempt.

        The next decode starts whole again.
        """
        tiled = recipe.tiled_decode or getattr(self._vae, "use_tiling", False)
        try:
            return with_room(self._decoding(vae, recipe, tiled=tiled), *args, **kwargs)
        except torch.OutOfMemoryError:
            if tiled or not recipe.tiles_if_needed or not hasattr(vae, "use_tiling"):
                raise
        output = self._decoding(vae, recipe, tiled=True)(*args, **kwargs)
        if not self._noted_tiling:
            self._noted_tiling = True
            self._note(f"Latents of {list(args[0].shape)} were decoded in tiles, since they didn't fit whole.")
        return output

    def _decoding(self, vae: Any, recipe: Recipe, *, tiled: bool) -> Callable[..., Any]:
        """The way to decode. Only the half-precision copy is replayed, since a pipeline may change its own VAE."""

        def decode(*args: Any, **kwargs: Any) -> Any:
            return _private_copy(vae, tiled=tiled, sliced=recipe.sliced_decode).decode(*args, **kwargs)

        if tiled or not (recipe.cuda_graphs and recipe.half_vae):
            return decode
        if recipe not in self._replayers:
            self._replayers[recipe] = Replayer("vae", decode)
        return self._replayers[recipe]


def _private_copy(vae: Any, *, tiled: bool, sliced: bool) -> Any:
    """It shares the weights. Whatever a decode leaves on it goes with it."""
    private = copy.copy(vae)
    if hasattr(vae, "use_tiling"):
        vars(private)["use_tiling"] = tiled
    if sliced:
        vars(private)["use_slicing"] = True
    return private


def _sample_of(latents: Tensor) -> Tensor:
    """The middle of the first frames."""
    if latents.ndim == 5:
        latents = latents[:, :, :SAMPLE_FRAMES]
    for axis in (-2, -1):
        side = min(latents.shape[axis], SAMPLE_SIDE)
        latents = latents.narrow(axis, (latents.shape[axis] - side) // 2, side)
    return latents.contiguous()
