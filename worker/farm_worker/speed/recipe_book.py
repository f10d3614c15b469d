"""Resolves a job's recipe from its quality, the model's options and the GPU. Each fallback is noted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import torch

from farm.spec.card import Abilities, Offload, Options
from farm.spec.memory_mode import MemoryMode
from farm.spec.request import Quality
from farm_worker.calls.device import capacity_bytes
from farm_worker.protocol import LoraFile
from farm_worker.sharing import sharing_of
from farm_worker.speed import attention, fp8
from farm_worker.speed.recipe import STOCK, Recipe
from farm_worker.speed.regions import blocks_of
from farm_worker.speed.sparse import scope as sparse_scope
from farm_worker.speed.sparse import support as sparse_support
from farm_worker.speed.streaming import working_bytes


@dataclass(frozen=True)
class Traits:
    """What a runner says of its model, so that recipes can suit it."""

    weights_bytes: int
    offload: Offload = "none"
    """How the weights move between host and device for every job."""
    can_offload: bool = False
    """A model that is whole on the device can be offloaded for one job."""
    quantized: bool = False
    alters_denoisers: bool = False
    """Every render changes the shared denoisers while it runs, as perturbed-attention guidance does."""
    can_halve_vae: bool = False


@lru_cache(256)
def _interned(recipe: Recipe) -> Recipe:
    """One object for equal recipes.

    The loop compares them at every turn, which is quickest by identity.
    """
    return recipe


class RecipeBook:
    """The speed-ups that one model may use on this worker."""

    def __init__(
        self,
        denoisers: Mapping[str, torch.nn.Module],
        traits: Traits,
        options: Options,
        device: torch.device,
        note: Callable[[str], None],
        *,
        compile: bool,
    ) -> None:
        self._denoisers = denoisers
        self._traits = traits
        self._options = options
        self._device = device
        self._note = note
        self._steady = traits.offload == "none" and device.type == "cuda"
        """The weights stay on a GPU, and in one place, from one call to the next."""
        self._streamed = traits.offload in ("group", "sequential")
        """The weights stay on the host, and each block gets copies in the form that its code reads."""
        if self._streamed and not options.offload:
            note("The weights don't all fit the GPU, so they stream in layer by layer, and stay while there is room.")
        self._lossless = self._choose_lossless(compile=compile)
        self._fast: Recipe | None = None

    def resolve(
        self,
        quality: Quality,
        abilities: Abilities,
        memory_mode: MemoryMode = MemoryMode.NONE,
        loras: tuple[LoraFile, ...] = (),
    ) -> Recipe:
        offloaded = memory_mode >= MemoryMode.OFFLOADED and self._traits.can_offload
        if quality == "exact" or offloaded:
            speed_ups = STOCK
        elif quality == "lossless":
            speed_ups = self._lossless
        else:
            speed_ups = replace(self._choose_fast(), block_cache=bool(self._options.block_cache))

        changes_model = speed_ups.block_cache or self._traits.alters_denoisers or self._traits.offload == "model"
        journalled = abilities.resumes and not speed_ups.block_cache  # which needs to see every call
        recipe = replace(
            speed_ups,
            sharing=sharing_of(quality, memory_mode, abilities, changes_model=changes_model),
            loras=loras,
            fair_lora_rounding=quality != "exact",
            verifies=speed_ups is not STOCK,
            journalled=journalled,
            step_cache=journalled and quality == "fast",
            whole_device=memory_mode >= MemoryMode.ALONE,
            tiled_vae=memory_mode >= MemoryMode.TILED and quality != "exact",  # tiles are blended
            offloaded=offloaded,
        )
        return _interned(recipe)

    def _choose_lossless(self, *, compile: bool) -> Recipe:
        has_blocks = any(map(blocks_of, self._denoisers.values()))
        if compile and not has_blocks:
            self._note("Running uncompiled: this model declares no repeated blocks.")
        compiled = compile and has_blocks
        backend = self._choose_attention_backend()
        half_vae = (self._steady or self._streamed) and self._traits.can_halve_vae
        # Merging into streamed weights would fill RAM with the changed ones and their backups.
        can_merge = not (self._traits.quantized or self._streamed)
        return Recipe(
            merged_loras=(compiled or self._steady) and can_merge,
            compiled=compiled,
            rewrites=compiled,
            channels_last=compiled and self._steady,
            # A LoRA can't be merged into quantized weights, and a graph would not see its layers
            # come and go.
            cuda_graphs=compiled and self._steady and not self._traits.quantized,
            attention_kernel=self._choose_attention_kernel() if compiled and not backend else None,
            attention_backend=backend,
            half_vae=half_vae,
            compiled_vae=half_vae and compile,
            tiled_decode=self._options.vae_tiling,
            sliced_decode=self._options.vae_slicing,
            tiles_if_needed=self._device.type == "cuda",
        )

    def _choose_attention_backend(self) -> str | None:
        name = self._options.attention
        if name and (fault := attention.find_backend_fault(name, self._device)):
            self._note(f"Not using the attention backend {name}. {fault}")
            return None
        return name

    def _choose_attention_kernel(self) -> str | None:
        for name, kernel in attention.KERNELS.items():
            if not kernel.runs_on(self._device):
                continue
            fault = attention.find_kernel_fault(name, self._device)
            if fault is None:
                return name
            self._note(f"Not using {name}, which is faster on this GPU. {fault}")
        return None

    def _choose_fast(self) -> Recipe:
        """The lossless recipe with sparse attention, and as much FP8 as can be had.

        It is chosen at the first job that asks.
        """
        if self._fast is None:
            linear = self._can_use_fp8()
            sparse = self._can_be_sparse()
            has_fp8_kernel = sparse or bool(self._lossless.attention_kernel)
            in_attention = linear and self._options.fp8_attention and has_fp8_kernel
            self._fast = replace(self._lossless, fp8_linear=linear, fp8_attention=in_attention, sparse_attention=sparse)
        return self._fast

    def _can_be_sparse(self) -> bool:
        if not (self._options.sparse_attention and self._lossless.compiled) or self._lossless.attention_backend:
            return False
        return sparse_support.runs_on(self._device) and any(map(sparse_scope.has_patches, self._denoisers.values()))

    def _can_use_fp8(self) -> bool:
        if not (self._options.fp8 and self._lossless.compiled and (self._steady or self._streamed)):
            return False
        if self._traits.quantized or not fp8.runs_on(self._device):
            return False
        if self._streamed:
            return not self._options.block_cache  # a block that it skips would be uploaded and run again
        # The copies are kept beside the weights, which other recipes need.
        needed = self._traits.weights_bytes + fp8.bytes_of_copies(self._denoisers.values())
        capacity = capacity_bytes(self._device)
        if needed + working_bytes(capacity) > capacity:
            self._note("`fast` runs without FP8: there is no room for a second copy of the weights.")
            return False
        return True
