"""How a job is rendered: which speed-ups, which LoRAs, in how much memory, and how it shares the GPU."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from farm_worker.protocol import LoraFile
from farm_worker.sharing import Sharing

IN_BLOCKS = ("compiled", "rewrites", "attention_kernel", "fp8_linear", "fp8_attention")
"""The speed-ups that a single block can do without. Each comes after those that it needs."""
NEEDED_BY = {
    "compiled": ("channels_last", "rewrites", "attention_kernel", "fp8_linear", "fp8_attention", "sparse_attention"),
    "half_vae": ("compiled_vae",),
}


@dataclass(frozen=True)
class Recipe:
    """Resolved once for each job, by the model's `RecipeBook`. No other code asks what a job's quality is.

    The defaults are the stock model. Changing a model's form takes a moment, so only jobs with equal
    recipes take turns together.
    """

    sharing: Sharing = Sharing.TAKES_TURNS
    loras: tuple[LoraFile, ...] = ()
    merged_loras: bool = False
    """They are added to the denoisers' weights, which leaves compiled code as it is."""
    fair_lora_rounding: bool = False
    """An unmerged LoRA is added to 16-bit outputs without bias. Diffusers rounds a faint one away."""
    verifies: bool = False
    """Its speed-ups are compared with the stock path, where no verdict on them is known."""

    # The denoisers.
    compiled: bool = False
    rewrites: bool = False
    """Compiled code uses other formulas for the same mathematics."""
    channels_last: bool = False
    cuda_graphs: bool = False
    attention_kernel: str | None = None
    """A name from `attention.KERNELS`, for compiled code."""
    attention_backend: str | None = None
    """One of diffusers' own, which the model's options chose."""
    fp8_linear: bool = False
    fp8_attention: bool = False
    split_tokens: bool = False
    """Several GPUs share the call's tokens. No job's recipe has it: it is set for one call at a time."""
    exemptions: frozenset[tuple[str, str]] = frozenset()
    """Each names a speed-up, and a block that runs without it."""

    # Work that is skipped.
    sparse_attention: bool = False
    """Compiled attention over many tokens may leave blocks of them out. It checks itself as it runs."""
    step_cache: bool = False
    block_cache: bool = False
    """Diffusers' own, which the model's options chose."""
    journalled: bool = False
    """Its calls may be answered without running them: on resuming, and for previews."""

    # The VAE.
    half_vae: bool = False
    compiled_vae: bool = False
    tiled_decode: bool = False
    sliced_decode: bool = False
    tiles_if_needed: bool = False
    """A decode that runs out of memory is done again in tiles."""

    # Memory, after an attempt ran out of it.
    whole_device: bool = False
    """Other models are parked while it runs."""
    tiled_vae: bool = False
    """Encoding is tiled too."""
    offloaded: bool = False
    """A model that is otherwise whole on the device moves there part by part."""

    def without(self, *speed_ups: str) -> Self:
        """Turn speed-ups off, by their fields' names, and with them whatever can't work alone."""
        off = {*speed_ups, *(needing for speed_up in speed_ups for needing in NEEDED_BY.get(speed_up, ()))}
        if "attention_kernel" in off and not self.sparse_attention:
            off.add("fp8_attention")
        if "merged_loras" in off and self.loras:
            off.add("cuda_graphs")  # a graph would not see a LoRA's layers come and go
        defaults: dict[str, Any] = {name: getattr(STOCK, name) for name in off}
        exemptions = frozenset(exemption for exemption in self.exemptions if exemption[0] not in off)
        return replace(self, **defaults, exemptions=exemptions)

    def exempting(self, speed_up: str, blocks: Iterable[str]) -> Self:
        return replace(self, exemptions=self.exemptions | {(speed_up, block) for block in blocks})

    def for_block(self, name: str) -> Self:
        exempt_from = [speed_up for speed_up, block in self.exemptions if block == name]
        return self.without(*exempt_from) if exempt_from else self

    @property
    def approximates(self) -> bool:
        """Whether it skips work, and measures the error of that as it runs."""
        return self.step_cache or self.sparse_attention

    @cached_property
    def denoiser_speed_ups(self) -> tuple[str, ...]:
        """Those that are verified on a denoiser's call. CUDA graphs are checked as they are replayed."""
        merging = ["merged_loras"] if self.loras else []
        return tuple(speed_up for speed_up in (*merging, *IN_BLOCKS) if getattr(self, speed_up))

    @cached_property
    def vae_speed_ups(self) -> tuple[str, ...]:
        return tuple(speed_up for speed_up in ("half_vae", "compiled_vae") if getattr(self, speed_up))

    @cached_property
    def without_loras(self) -> Self:
        """The key for timings and CUDA graphs.

        Both stay good when a LoRA changes weights in place.
        """
        return replace(self, loras=())

    @cached_property
    def for_compiler(self) -> "Recipe":
        """The key for compiled code: what the rewrites read, and whether attention is split."""
        return Recipe(
            compiled=self.compiled,
            rewrites=self.rewrites,
            attention_kernel=self.attention_kernel,
            fp8_linear=self.fp8_linear,
            fp8_attention=self.fp8_attention,
            sparse_attention=self.sparse_attention,
            split_tokens=self.split_tokens,
        )

    @cached_property
    def for_decoder(self) -> "Recipe":
        """Only what a decode reads."""
        return Recipe(
            verifies=self.verifies,
            half_vae=self.half_vae,
            compiled_vae=self.compiled_vae,
            cuda_graphs=self.cuda_graphs,
            tiled_decode=self.tiled_decode,
            sliced_decode=self.sliced_decode,
            tiles_if_needed=self.tiles_if_needed,
        )

    @property
    def for_journal(self) -> list[tuple[str, float, str | None]]:
        """What must be equal for a journal to be replayed.

        The speed-ups needn't be: another GPU may take over.
        """
        return [(file.sha256, file.scale, file.expert) for file in self.loras]


STOCK = Recipe()
