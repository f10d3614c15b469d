"""Judges which of a request's inputs and arguments go together, so that none is given and then ignored."""

from typing import Any

from farm.spec.card import Card
from farm.spec.errors import suggest
from farm.spec.frames import opening_input
from farm.spec.request import JobRequest
from farm.spec.values import refused


def check_inputs(request: JobRequest, card: Card) -> None:
    """Refuse inputs that the model doesn't take, or doesn't take together."""
    given = set(request.inputs)
    if unknown := given - set(card.inputs):
        name = min(unknown)
        raise refused(f"inputs.{name}", f"{request.model} takes no such input. {suggest(name, card.inputs)}")
    opening = opening_input(request, card.motion)
    if opening and {"image", "video"} <= given:
        raise refused("inputs", "Start from an image or extend a video, not both.")
    for name in card.required_inputs:
        if name not in _supplied(request, card):
            raise refused(f"inputs.{name}", f"{request.model} needs one.")
    if not _fit_one_pipeline(given, opening, card):
        choices = "; or ".join(", ".join(input_set) for input_set in card.input_sets if input_set)
        raise refused("inputs", f"{request.model} can't take these together. It takes {choices}.")
    texts = {"prompt": request.prompt or request.scenes, "negative_prompt": request.negative_prompt}
    for name, text in texts.items():
        if text and f"{name}_embeds" in given:
            raise refused(f"inputs.{name}_embeds", f"It stands in for the {name}. Give only one of them.")


def _fit_one_pipeline(given: set[str], opening: str | None, card: Card) -> bool:
    # An opening alone goes to the pipeline that continues, whatever the others take.
    if not card.input_sets or given <= {opening}:
        return True
    spellings = [given]
    if opening:
        spellings.append(given - {opening} | {"image"})
    return any(names <= set(input_set) for input_set in card.input_sets for names in spellings)


def check_needs(request: JobRequest, card: Card, fields: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Refuse an argument or an input that would have no effect.

    `fields` are the arguments outside `params`, with defaults filled in. One left at its default asks for nothing.
    """
    fields = {name: value for name, value in fields.items() if value is not None and name in card.parameters}
    asked = {name: name for name, value in fields.items() if value not in ("", defaults[name])}
    asked |= {name: f"params.{name}" for name in request.params}
    asked |= {name: f"inputs.{name}" for name in request.inputs}
    present = {*fields, *request.params, *_supplied(request, card)}
    values = defaults | fields | request.params
    for name, param in asked.items():
        if name in card.ignored:
            raise refused(param, f"It has no effect on {request.model}. Leave it out.")
        for need in card.input_needs.get(name, []):
            if need not in present:
                raise refused(param, f"It has no effect without {_param_of(need, card)}. Give both, or neither.")
        if name in card.thresholds:
            switch, least = card.thresholds[name]
            if isinstance(values[switch], int | float) and values[switch] <= least:
                cause = f"It has no effect unless {_param_of(switch, card)} is above {least:g}."
                raise refused(param, f"{cause} Raise that, or leave this out.")


def _param_of(name: str, card: Card) -> str:
    """Where a request gives the pipeline's argument of this name."""
    if name in card.inputs:
        return f"inputs.{name}"
    if name in JobRequest.model_fields:
        return name
    return f"params.{name}"


def _supplied(request: JobRequest, card: Card) -> set[str]:
    """The arguments that its inputs supply. The end of a video serves as an image, and embeddings as their text."""
    names = {*request.inputs, *(name.removesuffix("_embeds") for name in request.inputs)}
    if opening_input(request, card.motion):
        names.add("image")
    return names
