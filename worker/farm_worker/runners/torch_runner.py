"""The base for a runner of a plain PyTorch model. Its author loads the modules, describes them, and samples."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from farm.spec.card import Card, InputKind, Motion, Options, Parameter
from farm.spec.errors import suggest
from farm.spec.plan import call_frames
from farm.spec.resolve import JSON_TYPES, SAMPLING
from farm_worker.calls.steps import Steps
from farm_worker.protocol import Snapshot
from farm_worker.runners.runner import UNPROVEN, InvalidModel, Output, Pixels, Runner, Sample, WindowRequest
from farm_worker.runners.tensor_inputs import read_tensors
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.recipe_book import Traits

__all__ = ["Description", "Job", "Motion", "Output", "TorchRunner"]

SAMPLE_SIDE = 64


@dataclass(frozen=True)
class Description:
    """What a model takes and makes. The farm refuses any request that asks for something else."""

    defaults: Mapping[str, Any]
    """Each setting and its default, whose type is the one that requests must give. Text is asked for with ""."""
    inputs: Mapping[str, InputKind] = field(default_factory=dict)
    required_inputs: Sequence[str] = ()
    sizes: Sequence[tuple[int, int]] | None = None
    """The only ones that it draws, the default first. Or else give `width` and `height` among the defaults."""
    size_multiple: int = 1
    motion: Motion | None = None
    """For a video model."""
    outputs_latents: bool = False
    """It answers the format `latents` with one tensor, which another job can take as an input."""


@dataclass(frozen=True)
class Job:
    """One picture, or one window of a video."""

    settings: Mapping[str, Any]
    """The description's defaults, with the request's values over them. It has `width` and `height` too."""
    inputs: Mapping[str, Any]
    """On the device. Pictures, masks and video are floats from 0 to 1, as frames by RGB by height by width."""
    history: Tensor | None
    """The frames that it goes on from, likewise, if the description's `motion` has a continuation."""
    generator: torch.Generator
    """The only source of randomness that a render may use, since other jobs run between its calls."""
    wants_latents: bool
    _steps: Steps

    def steps(self, count: int) -> Iterator[int]:
        """Count off a sampling loop's steps, and report each as it ends."""
        self._steps.begin(count)
        for step in range(count):
            yield step
            self._steps.advance()


class TorchRunner(Runner):
    """A subclass defines `load`, `describe` and `generate`."""

    denoiser_names: Sequence[str] = ()
    """The modules, of those that `load` returns, that the sampling loop calls at each step."""

    def __init__(self, snapshot: Snapshot, options: Options, device: torch.device, note: Callable[[str], None]) -> None:
        self.options = options
        self.device = device
        self.dtype: torch.dtype = getattr(torch, options.dtype or "float32")
        self.modules = nn.ModuleDict(self.load(snapshot.file or snapshot.parts, **options.runner_options))
        self.modules.eval().requires_grad_(requires_grad=False)
        _cast_floats(self.modules, self.dtype)
        self.denoisers = _denoisers_among(self.modules, self.denoiser_names)
        self.card = _card_of(self.describe(), options, type(self).__name__, snapshot.revision)
        self.traits = Traits(weights_bytes=sum(tensor.nbytes for tensor in _tensors_of(self.modules)))
        self.library_versions = [torch.__version__.partition("+")[0]]  # less the build tag, such as +cu130

    @abstractmethod
    def load(self, source: Path) -> Mapping[str, nn.Module]:
        """Build the modules on the CPU, from the model's folder or its one file. `runner_options` come as keywords."""

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def generate(self, job: Job) -> Output:
        """Render. Several jobs may be in here at once, so keep their state in local variables."""

    def sample_inputs(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """The required inputs, for the renders by which the farm tests the model. Override it for a tensor's."""
        names = self.card.required_inputs
        frames = {name: settings["num_frames"] if self.card.input_kinds[name] == "video" else 1 for name in names}
        size = (3, settings["height"], settings["width"])
        return {name: torch.full((frames[name], *size), 0.5, device=self.device, dtype=self.dtype) for name in names}

    def render(self, window: WindowRequest, recipe: Recipe, steps: Steps) -> Output:
        request = window.request
        job = Job(
            settings=self.settings_of(window),
            inputs={name: self._read_input(name, path) for name, path in window.inputs.items()},
            history=None if window.history is None else self._as_frames(window.history),
            generator=torch.Generator(request.generator_device).manual_seed(window.seed),
            wants_latents=request.format == "latents",
            _steps=steps,
        )
        return self.generate(job)

    def render_sample(self, sample: Sample, recipe: Recipe, steps: Steps) -> Output:
        card = self.card
        side = card.size_multiple * max(1, SAMPLE_SIDE // card.size_multiple)
        width, height = card.sizes[0] if card.sizes else (side, side)
        frames = call_frames(2, card.motion) if card.motion else 1
        asked = {"prompt": sample.prompt, "num_inference_steps": sample.steps}
        settings = self._with_defaults(asked) | {"width": width, "height": height, "num_frames": frames}
        job = Job(
            settings=settings,
            inputs=self.sample_inputs(settings),
            history=None,
            generator=torch.Generator().manual_seed(sample.seed),
            wants_latents=False,
            _steps=steps,
        )
        return self.generate(job)

    def settings_of(self, window: WindowRequest) -> dict[str, Any]:
        request = window.request
        asked = {name: getattr(request, name) for name in SAMPLING} | request.params | {"prompt": window.window.prompt}
        size = {"width": window.width, "height": window.height, "num_frames": window.window.frames}
        return self._with_defaults(asked) | size

    def move_to_device(self) -> None:
        self.modules.to(self.device)

    def move_to_host(self) -> None:
        self.modules.to("cpu")

    def _with_defaults(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        parameters = self.card.parameters.items()
        return {name: parameter.default if asked.get(name) is None else asked[name] for name, parameter in parameters}

    def _read_input(self, name: str, path: Path) -> Any:
        if path.suffix == ".safetensors":
            return read_tensors(name, path, self.device, self.dtype)
        if self.card.input_kinds[name] == "audio":
            return torch.from_numpy(np.load(path)).to(self.device)
        return self._as_frames(np.load(path))

    def _as_frames(self, pixels: Pixels) -> Tensor:
        return (torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2) / 255).to(self.dtype)


def _tensors_of(modules: nn.Module) -> Iterator[Tensor]:
    return chain(modules.parameters(), modules.buffers())


def _cast_floats(modules: nn.Module, dtype: torch.dtype) -> None:
    """`Module.to` would also cast a complex table, such as a rotary embedding's, and drop its imaginary part."""
    modules._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def _denoisers_among(modules: nn.ModuleDict, names: Sequence[str]) -> dict[str, nn.Module]:
    for name in names:
        if name not in modules:
            raise InvalidModel(f"denoiser_names: `load` returned no module '{name}'. {suggest(name, modules)}")
    return {name: modules[name] for name in names}


def _card_of(description: Description, options: Options, class_name: str, revision: str) -> Card:
    if unknown := options.defaults.keys() - description.defaults.keys():
        name = min(unknown)
        raise InvalidModel(f"defaults: {class_name} has no setting '{name}'. {suggest(name, description.defaults)}")
    if undescribed := set(description.required_inputs) - description.inputs.keys():
        raise InvalidModel(f"required_inputs: {class_name} gives no kind for '{min(undescribed)}'. Add it to `inputs`.")
    parameters = {
        name: Parameter(types=sorted(_json_types(name, default)), default=options.defaults.get(name, default))
        for name, default in description.defaults.items()
    }
    sizes = options.sizes or description.sizes
    return Card(
        revision=revision,
        pipeline=class_name,
        kind="video" if description.motion else "image",
        parameters=parameters,
        inputs=sorted(description.inputs),
        input_kinds=dict(description.inputs),
        required_inputs=list(description.required_inputs),
        sizes=list(sizes) if sizes else None,
        size_multiple=options.size_multiple or description.size_multiple,
        motion=description.motion,
        outputs_latents=description.outputs_latents,
        limits=options.limits,
        abilities=UNPROVEN,
    )


def _json_types(name: str, default: Any) -> set[Any]:
    if type(default) not in JSON_TYPES:
        raise InvalidModel(f"The default of '{name}' must be a boolean, a number, a string or a list.")
    return {"integer"} if type(default) is int else JSON_TYPES[type(default)]
