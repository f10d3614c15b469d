"""How a job is rendered: which speed-ups, which LoRAs, in how much memory, and how it shares the GPU."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from farm_worker.protocol import LoraFile
from farm_worker.sharing import Sharing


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

    # The denoisers.
    compiled: bool = False
    channels_last: bool = False
    cuda_graphs: bool = False
    attention_kernel: str | None = None
    """A name from `attention.KERNELS`, for compiled code."""
    attention_backend: str | None = None
    """One of diffusers' own, which the model's options chose."""
    fp8_linear: bool = False
    fp8_attention: bool = False

    # Work that is skipped.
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

    @cached_property
    def without_loras(self) -> Self:
        """The key for timings and CUDA graphs.

        Both stay good when a LoRA changes weights in place.
        """
        return replace(self, loras=())

    @cached_property
    def for_compiler(self) -> "Recipe":
        """The key for compiled code: only what the rewrites read."""
        return Recipe(
            compiled=self.compiled,
            attention_kernel=self.attention_kernel,
            fp8_linear=self.fp8_linear,
            fp8_attention=self.fp8_attention,
        )

    @property
    def for_journal(self) -> list[tuple[str, float, str | None]]:
        """What must be equal for a journal to be replayed.

        The speed-ups needn't be: another GPU may take over.
        """
        return [(file.sha256, file.scale, file.expert) for file in self.loras]


STOCK = Recipe()
