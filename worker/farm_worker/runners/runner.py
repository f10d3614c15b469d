"""The interface between the engine and a model. The engine knows a model only through this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from farm.spec.card import Abilities, Card, Options
from farm.spec.errors import FarmError, InvalidRequest
from farm.spec.plan import Window
from farm.spec.request import JobRequest
from farm_worker.calls.steps import Steps
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.recipe_book import Traits
from farm_worker.speed.verifying.verifier import Verifier

Pixels = NDArray[np.uint8]
"""Frames by height by width by RGB."""
UNPROVEN = Abilities(interleaves=False, stacks=False, resumes=False)


class InvalidModel(FarmError):
    """A model or its options are wrong in a way that waiting can't mend."""

    code = "setup_error"


@dataclass(frozen=True)
class WindowRequest:
    """One window of a job."""

    request: JobRequest
    window: Window
    width: int | None
    height: int | None
    """The size to render, which is the request's rounded up."""
    seed: int
    inputs: Mapping[str, Path]
    """The inputs that apply to this window.

    Each is a `.safetensors` or a `.npy` file, as `Workspace` describes.
    """
    history: Pixels | None
    """The frames that it goes on from, if any."""


@dataclass(frozen=True)
class Sample:
    """The smallest render that a model can make, from inputs of the runner's own."""

    prompt: str
    steps: int
    seed: int
    with_optional_picture: bool = False


@dataclass(frozen=True)
class Output:
    """What a render made. The engine checks that it is finite and large enough."""

    frames: torch.Tensor | None = None
    """Floats from 0 to 1, as frames by RGB by height by width, on any device."""
    sound: torch.Tensor | None = None
    """Channels by time."""
    sample_rate: int = 0
    latents: torch.Tensor | None = None
    """In place of the rest, for the format `latents`."""
    filtered: bool = False
    """The model's content filter blocked it."""


class Runner(ABC):
    """One model. Making a runner loads the model into host memory.

    A render runs on its job's own thread. Several may be under way at once, unless the probe finds that this
    changes their results, so a render should keep its state to itself.
    """

    card: Card
    """Its abilities are `UNPROVEN`: the engine probes for those."""
    options: Options
    """The admin's, with the defaults of the model's family filled in."""
    traits: Traits
    denoisers: Mapping[str, torch.nn.Module]
    """The engine takes over the calls of these modules, which gives batching, stopping, resuming and speed-ups."""
    library_versions: Sequence[str]
    """A journal that was recorded under other versions is not replayed."""
    takes_optional_picture = False
    verifier: Verifier
    """The engine sets this once the model is loaded, for the speed-ups that a runner applies itself."""

    @abstractmethod
    def render(self, window: WindowRequest, recipe: Recipe, steps: Steps) -> Output:
        """Render a window, and tell `steps` how far it has come. The same request must make the same calls.

        For a preview, this is called again from inside one of its own denoiser calls.
        """

    @abstractmethod
    def render_sample(self, sample: Sample, recipe: Recipe, steps: Steps) -> Output:
        """Render for the probe or for a self-test."""

    @abstractmethod
    def settings_of(self, window: WindowRequest) -> Mapping[str, Any]:
        """All that shapes a window besides its seed and inputs, as JSON. A journal replays only if these are equal."""

    @abstractmethod
    def move_to_device(self) -> None: ...

    @abstractmethod
    def move_to_host(self) -> None: ...

    def rendering(self, recipe: Recipe) -> AbstractContextManager[None]:
        """Make the changes to the shared model that a recipe needs for one window, and undo them however it ends."""
        return nullcontext()

    def release(self) -> None:
        """Let go of whatever it keeps on the device besides the weights."""
        return

    def apply_loras(self, recipe: Recipe, on_change: Callable[[torch.Tensor], None]) -> None:
        """Put in a recipe's LoRAs, or none of them.

        Tell `on_change` of each weight that is changed in place.
        """
        raise InvalidRequest("loras: This model takes none. Leave them out.")

    def remove_loras(self) -> None:
        """Leave the weights exactly as they were loaded."""
        return
