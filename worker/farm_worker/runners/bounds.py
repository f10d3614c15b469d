"""Refuses `params` that would make a model do unbounded work between two denoiser calls, where no stop is heard."""

from farm.spec import limits
from farm.spec.card import Card
from farm.spec.errors import InvalidRequest
from farm.spec.request import JobRequest

TEXT_TOKENS = 4096


def check_counts(request: JobRequest, card: Card) -> None:
    """Check each whole-number parameter against a limit, which is never below the parameter's default."""
    for name, value in request.params.items():
        parameter = card.parameters.get(name)
        if parameter is None or type(value) is not int or "number" in parameter.types:
            continue
        limit = _limit_of(name, card)
        if isinstance(parameter.default, int):
            limit = max(limit, abs(parameter.default))
        if abs(value) > limit:
            raise InvalidRequest(f"params.{name}: The limit is {limit}.")


def _limit_of(name: str, card: Card) -> int:
    """Only its name tells what a parameter counts."""
    words = set(name.split("_"))
    if "seed" in words:
        return limits.SEED
    if "steps" in words:
        return card.limits.steps or limits.STEPS
    if words & {"length", "len", "tokens"}:
        return TEXT_TOKENS
    if words & {"area", "pixels"}:
        return card.limits.pixels or limits.PIXELS
    if "frames" in words:
        return card.limits.frames or limits.FRAMES
    return limits.SIDE
