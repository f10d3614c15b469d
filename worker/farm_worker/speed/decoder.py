"""Decodes latents on a GPU with a half-precision, channels-last, compiled twin of the pipeline's VAE."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm.spec.card import Options
from farm.spec.errors import SetupError
from farm_worker import blame
from farm_worker.calls import faults
from farm_worker.calls.job_thread import on_loop_thread
from farm_worker.speed import wan
from farm_worker.speed.means import Means
from farm_worker.speed.regions import SPEED_ERRORS, Regions, blocks_of
from farm_worker.speed.rewrites import Kernels

LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Decoder:
    def __init__(self, vae: Any, pipeline: Any, options: Options, means: Means, note: Callable[[str], None]) -> None:
        """A model that is offloaded gets no twin, nor does sound, where rounding is heard as noise."""
        self._vae, self._compiled, self._note = vae, means.compile, note
        self._twinned = means.steady and any(weight.ndim > 3 for weight in vae.parameters())
        self._twinned &= not getattr(pipeline, "vocoder", None) or hasattr(pipeline, "audio_vae")
        wanted = {"use_tiling": options.vae_tiling, "use_slicing": options.vae_slicing}
        for name in [name for name, on in wanted.items() if on and not hasattr(vae, name)]:
            raise SetupError(f"vae_{name.removeprefix('use_')}: This model's VAE can't do that.")
        self._switches = {name: True for name, on in wanted.items() if on}
        # A pipeline that widens its VAE to decode does so because float16 overflows in it.
        overflows = hasattr(pipeline, "upcast_vae") and self._vae.config.get("force_upcast")
        self._dtype = torch.bfloat16 if overflows or self._vae.dtype == torch.bfloat16 else torch.float16
        self._twin: Any = None
        self._too_large: set[torch.Size] = set()

    def stand_in(self, stock: bool) -> Any:
        """The VAE for a job's copy of the pipeline. Only its decoding differs, and not even that for `stock`."""
        vae = copy.copy(self._vae)
        vars(vae)["decode"] = partial(on_loop_thread, self._vae.decode if stock else self._decode)
        vars(vae)["encode"] = partial(on_loop_thread, self._vae.encode)
        return vae

    def release(self) -> None:
        self._twin = None
        self._too_large.clear()

    def _decode(self, latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._twinned:
            try:
                halved = pytree.tree_map_only(torch.Tensor, self._halve, ((latents, *args), kwargs))
                output = self._fitting(self._made_twin(), *halved)
                if all(leaf.sum(dtype=torch.float32).isfinite() for leaf in pytree.tree_leaves(output)):
                    return pytree.tree_map_only(torch.Tensor, lambda leaf: leaf.to(latents.dtype), output)
                if latents.isfinite().all():
                    self._twinned, self._twin = False, None
                    self._note("Decoding in the model's own precision, since half precision overflowed.")
            except SPEED_ERRORS as error:
                faults.raise_if_the_devices(error)
                output = self._fitting(self._vae, (latents, *args), kwargs)  # if this raises too, the job is at fault
                self._twinned, self._compiled, self._twin = self._compiled, False, None
                how = "uncompiled" if self._twinned else "in the model's own precision"
                self._note(f"Decoding {how}, since the quicker way failed. {blame.describe(error)}")
                return output
        return self._fitting(self._vae, (latents, *args), kwargs)

    def _halve(self, tensor: torch.Tensor) -> torch.Tensor:
        layout = LAYOUTS.get(tensor.ndim, torch.preserve_format)
        return tensor.to(self._dtype, memory_format=layout) if tensor.ndim > 1 else tensor

    def _made_twin(self) -> Any:
        if self._twin is None:
            twin = copy.deepcopy(self._vae)
            for weight in filter(torch.is_floating_point, chain(twin.parameters(), twin.buffers())):
                weight.data = weight.data.to(self._dtype, memory_format=LAYOUTS.get(weight.ndim, torch.preserve_format))
            wan.spare_copies(twin)
            if self._compiled and hasattr(twin, "decoder"):
                Regions(blocks_of(twin.decoder)).use(Kernels())
            self._twin = twin
        return self._twin

    def _fitting(self, vae: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Whole if that fits, and otherwise in tiles, which saves the job another attempt."""
        shape, tileable = args[0].shape, hasattr(vae, "use_tiling")
        tiled = {"use_tiling": True} if shape in self._too_large or getattr(self._vae, "use_tiling", False) else {}
        own = copy.copy(vae)  # what a decode leaves on it goes with it
        vars(own).update(self._switches | tiled)
        try:
            return own.decode(*args, **kwargs)
        except torch.OutOfMemoryError:
            if not (args[0].is_cuda and tileable) or own.use_tiling:
                raise
        del own
        self._too_large.add(shape)
        self._note(f"Decoding latents of {list(shape)} in tiles, since they don't fit whole.")
        return self._fitting(vae, args, kwargs)
