"""Chooses the pipeline for one window of a job, and works out what to call it with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from farm.spec.card import InputKind
from farm.spec.errors import InvalidRequest
from farm.spec.plan import Plan
from farm.spec.resolve import SAMPLING
from farm_worker import blame
from farm_worker.calls import faults
from farm_worker.protocol import Start, Workspace
from farm_worker.runners.diffusers.load import denoisers
from farm_worker.runners.diffusers.parameters import LENGTH_ARGUMENTS
from farm_worker.runners.diffusers.resident import Resident
from farm_worker.runners.diffusers.variants import Variant


def plain_arguments(start: Start, plan: Plan, part: int, resident: Resident) -> dict[str, Any]:
    """The request over the model's defaults."""
    request, window = start.request, plan.window(part)
    wanted = {name: getattr(request, name) for name in SAMPLING}
    wanted |= {"prompt": window.prompt, "num_frames": window.frames, "width": plan.width, "height": plan.height}
    given = {name: value for name, value in wanted.items() if name in resident.card.parameters and value is not None}
    if sound := resident.card.sound:
        given |= dict.fromkeys(LENGTH_ARGUMENTS, request.seconds) | {"initial_audio_sampling_rate": sound.sample_rate}
    if "padding_mask_crop" in resident.fixed | request.params:
        given["output_type"] = "pil"  # the only form in which diffusers pastes the crop back
    if request.format == "latents":
        given["output_type"] = "latent"
    embedded = {name.removesuffix("_embeds") for name in request.inputs if name.endswith("_embeds")}
    return {name: value for name, value in (resident.fixed | request.params | given).items() if name not in embedded}


def choose(start: Start, plan: Plan, part: int, resident: Resident, continuing: bool) -> tuple[Variant, dict[str, Any]]:
    """The pipeline, and the job's inputs as that takes them."""
    request, closing = start.request, plan.window(part) is plan.windows[-1]
    names = {name for name in request.inputs if name != plan.opening and (closing or name != "last_image")}
    fitting = [resident.continuer] if continuing else [variant for variant in resident.variants if variant.takes(names)]
    if not fitting or names - fitting[0].inputs.keys():
        raise InvalidRequest(f"inputs: {request.model} can't take {', '.join(sorted(names))} like this.")
    variant = fitting[0]
    for name in [] if continuing else sorted(request.params.keys() - variant.arguments.keys()):
        raise InvalidRequest(f"params.{name}: It has no effect with these inputs. Leave it out.")
    dtype = next((denoiser.dtype for denoiser in denoisers(variant.pipeline).values()), None)
    return variant, {name: _read(name, variant.inputs[name], start.workspace, resident.device, dtype) for name in names}


@contextmanager
def blaming_tensors(start: Start) -> Iterator[None]:
    """Only the model can tell that a tensor has the wrong shape, and then another attempt would fare no better."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError, AttributeError, TypeError) as error:
        given = [f"inputs.{name}" for name in start.request.inputs if start.workspace.tensors(name).exists()]
        faults.raise_if_the_devices(error)
        if not given:
            raise
        raise InvalidRequest(f"{', '.join(given)}: The model can't use it. {blame.describe(error)}") from None


def _read(name: str, kind: InputKind, workspace: Workspace, device: torch.device, dtype: torch.dtype | None) -> Any:
    if workspace.tensors(name).exists():  # a refiner takes another job's latents as its picture
        return _tensors(name, load_file(workspace.tensors(name), str(device)), None if "latents" in name else dtype)
    values = np.load(workspace.opening(name))
    if kind == "audio":
        samples = torch.from_numpy(values).to(device, dtype)
        return samples[None] if name.endswith("waveforms") else samples
    pictures = [Image.fromarray(frame).convert("L" if kind == "mask" else "RGB") for frame in values]
    return pictures if kind == "video" or len(pictures) > 1 else pictures[0]


def _tensors(name: str, found: dict[str, torch.Tensor], dtype: torch.dtype | None) -> Any:
    """The tensor of that name, or the only one. NAME.0 and NAME.1 make a list, and NAME.0.1 is in a list of lists."""
    found = {key: tensor.to(dtype=dtype if tensor.is_floating_point() else None) for key, tensor in found.items()}

    def gather(key: str) -> Any:
        if key in found:
            return found[key]
        items: list[Any] = []
        while any(f"{other}.".startswith(f"{key}.{len(items)}.") for other in found):
            items.append(gather(f"{key}.{len(items)}"))
        return items

    if isinstance(value := gather(name), list) and not value:
        if len(found) != 1:
            raise InvalidRequest(f"inputs.{name}: The file has several tensors, and none is named {name} or {name}.0.")
        [value] = found.values()
    return value
