"""The rule for LoRAs: each tensor of a file has its place in the model, or the file is refused."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

from farm.spec.errors import InvalidRequest
from farm_worker.calls.device import raise_if_device_error
from farm_worker.protocol import LoraFile
from farm_worker.runners.diffusers.lora import contents, converters, original_names
from farm_worker.runners.diffusers.lora.contents import Contents
from farm_worker.runners.diffusers.lora.targets import Share, Targets
from farm_worker.runners.diffusers.lora.updates import Update, take_updates

NAMES_SHOWN = 4
"""A job's error holds 600 characters."""
NO_LAYER = "The model has no such layer"
UNKNOWN = "Of no kind that the farm knows"


@dataclass(frozen=True)
class Patch:
    """An update, and the parameters that it goes to."""

    update: Update
    shares: list[Share]


class Misfit(Exception):
    """Says why a layer's tensors can't be applied."""


def fit(file: LoraFile, pipeline: Any, targets: Targets, denoiser: str) -> list[Patch]:
    """Read a file that is for that denoiser. Raises InvalidRequest unless all of it can be applied."""
    try:
        read = contents.read(file.path)
    except (ValueError, TypeError):
        raise InvalidRequest(f"loras: The PEFT config in the header of {file.name} is damaged.") from None
    places = {name: targets.find(name, denoiser) for name in read.groups}
    if not all(places.values()):
        traced = converters.trace(pipeline, read.groups, targets, denoiser)
        places = {name: shares or traced.get(name, []) for name, shares in places.items()}

    patches = []
    misfits: dict[str, list[str]] = defaultdict(list)
    for layer_name, group in read.groups.items():
        shares = places[layer_name]
        if not shares and original_names.is_for_removed_layer(layer_name, pipeline.components[denoiser]):
            continue
        try:
            patches += _fit_layer(read, layer_name, shares)
        except Misfit as misfit:
            misfits[str(misfit)] += group.names.values()
    if read.strays:
        misfits[UNKNOWN] += read.strays
    if misfits:
        raise _refusal(file, read, misfits)
    if not patches:
        raise InvalidRequest(f"loras: {file.name} changes no layer of this model. Use one that was made for it.")
    return patches


def _fit_layer(read: Contents, layer_name: str, shares: list[Share]) -> list[Patch]:
    if not shares:
        raise Misfit(NO_LAYER)
    tensors = dict(read.groups[layer_name].tensors)
    if not all(tensor.numel() and tensor.float().sum().isfinite() for tensor in tensors.values()):
        raise Misfit("Empty or not finite")
    try:
        updates = take_updates(tensors, partial(read.strength, layer_name))
        shapes = [update.shape() for update in updates]
    except KeyError:
        raise Misfit("Part of a set whose rest is missing") from None
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        raise_if_device_error(error)
        raise Misfit("Their shapes don't go together") from None
    if tensors:
        raise Misfit("Part of a set whose rest is missing")
    return [_fit_update(update, shape, shares) for update, shape in zip(updates, shapes, strict=True)]


def _fit_update(update: Update, shape: tuple[int, ...], shares: list[Share]) -> Patch:
    if update.parameter == "bias":
        shares = [Share(share.target.bias(), share.rows) for share in shares]
        if any(share.target.parameter is None for share in shares):
            raise Misfit("The layer has no bias")
    target = shares[0].target
    wanted = (sum(len(share.rows) for share in shares), *target.shape[1:])
    if not _has_same_values(shape, wanted):
        raise Misfit(f"For a {update.parameter} of {list(shape)}, where the model's is {list(wanted)}")
    dora = update.dora
    if dora and (len(wanted) < 2 or len(dora.lengths) != wanted[dora.axis]):
        raise Misfit("The DoRA's magnitudes don't match the layer")
    if target.is_quantized and not hasattr(target.layer, "in_features"):
        raise Misfit("The layer is quantized, and not linear")
    return Patch(update, shares)


def _has_same_values(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether two shapes are equal but for axes of length 1, and a convolution's being flattened to a matrix."""
    as_matrix = (wanted[0], math.prod(wanted[1:]))
    return _squeezed(given) in (_squeezed(wanted), _squeezed(as_matrix))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _refusal(file: LoraFile, read: Contents, misfits: dict[str, list[str]]) -> InvalidRequest:
    count = sum(map(len, misfits.values()))
    total = read.tensor_count
    sentences = [f"loras: {file.name} doesn't fit this model: {count} of its {total} tensors can't be applied."]
    sentences.append(f"Only {total - count} can." if count < total else "None can.")
    sentences.append("Use a LoRA that was made for this model.")
    for cause, names in list(misfits.items())[:NAMES_SHOWN]:
        shown = sorted(names)[: max(1, NAMES_SHOWN // len(misfits))]
        more = f", and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
        sentences.append(f"{cause}: {', '.join(name[:200] for name in shown)}{more}.")
    return InvalidRequest(" ".join(sentences))
