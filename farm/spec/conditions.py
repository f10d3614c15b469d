"""Judges which of a request's inputs and arguments go together, so that none is given and then ignored."""

from typing import Any

from farm.spec.card import Card
from farm.spec.errors import suggest
from farm.spec.plan import opening_input
from farm.spec.request import JobRequest
from farm.spec.values import refused


def check_inputs(request: JobRequest, card: Card) -> None:
    given, opening = set(request.inputs), opening_input(request, card.motion)
    for name in sorted(given - set(card.inputs)):
        raise refused(f"inputs.{name}", f"{request.model} takes no such input. {suggest(name, card.inputs)}")
    if opening and {"image", "video"} <= given:
        raise refused("inputs", "Start from an image or extend a video, not both.")
    for name in card.required_inputs:
        if name not in _at_hand(request, card):
            raise refused(f"inputs.{name}", f"{request.model} needs one.")
    # A lone opening goes to the pipeline that continues, whatever the others take.
    readings = [given, given - {opening} | {"image"}] if opening else [given]
    fits = any(reading <= set(together) for together in card.input_sets for reading in readings)
    if card.input_sets and given - {opening} and not fits:
        choices = "; or ".join(", ".join(together) for together in card.input_sets if together)
        raise refused("inputs", f"{request.model} can't take these together. It takes {choices}.")
    for name in ("prompt", "negative_prompt"):
        if f"{name}_embeds" in given and (getattr(request, name) or (name == "prompt" and request.scenes)):
            raise refused(f"inputs.{name}_embeds", f"It stands in for the {name}. Give only one of them.")


def check_needs(request: JobRequest, card: Card, fields: dict[str, Any], defaults: dict[str, Any]) -> None:
    """`fields`: the arguments outside `params`, defaults filled in. One left at its default asks for nothing."""
    fields = {name: value for name, value in fields.items() if value is not None and name in card.parameters}
    asked = {name: name for name, value in fields.items() if value not in ("", defaults[name])}
    asked |= {name: f"params.{name}" for name in request.params}
    asked |= {name: f"inputs.{name}" for name in request.inputs}
    present = {*fields, *request.params, *_at_hand(request, card)}
    for name, param in asked.items():
        if name in card.ignored:
            raise refused(param, f"It has no effect on {request.model}. Leave it out.")
        for need in card.input_needs.get(name, []):
            if need not in present:
                raise refused(param, f"It has no effect without {_place(need, card)}. Give both, or neither.")
        if name in card.thresholds:
            switch, least = card.thresholds[name]
            if isinstance(value := (defaults | fields | request.params)[switch], int | float) and value <= least:
                cause = f"It has no effect unless {_place(switch, card)} is above {least:g}."
                raise refused(param, f"{cause} Raise that, or leave this out.")


def _place(name: str, card: Card) -> str:
    return f"inputs.{name}" if name in card.inputs else name if name in JobRequest.model_fields else f"params.{name}"


def _at_hand(request: JobRequest, card: Card) -> set[str]:
    """The end of a video serves as an image, and embeddings as their text."""
    names = {*request.inputs, *(name.removesuffix("_embeds") for name in request.inputs)}
    return names | {"image"} if opening_input(request, card.motion) else names
