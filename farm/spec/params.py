"""Holds a pipeline's own arguments to the limits of the fields that they could stand in for.

A card gives only an argument's type, so its name has to say what it counts.
"""

import math
import re
from typing import Any

from farm.spec import limits
from farm.spec.card import Card, Limits
from farm.spec.values import refused

SCHEDULE = re.compile(r"(.*_)?(timesteps|sigmas)")
"""A list with one item for each step."""
OTHER_COUNTS = 8192


def check_params(params: dict[str, Any], card: Card) -> None:
    """Refuse an argument that asks for more than a request's own fields may.

    Such an argument could make unbounded work between two denoiser calls, where no stop is heard.
    """
    for name, value in params.items():
        parameter = card.parameters[name]
        if value == parameter.default:
            continue
        if isinstance(value, list) and SCHEDULE.fullmatch(name):
            _check(name, len(value), card.limits.steps or limits.STEPS, "steps")
        elif isinstance(value, int | float) and (limit := _limit_of(name, card.limits)):
            _check(name, value, *limit)
        elif isinstance(value, int) and "number" not in parameter.types and "seed" not in name:
            _check(name, value, OTHER_COUNTS, "for a count")


def _check(name: str, amount: float, most: int, unit: str) -> None:
    if abs(amount) > most:
        raise refused(f"params.{name}", f"The limit is {most} {unit}.")


def _limit_of(name: str, model_limits: Limits) -> tuple[int, str] | None:
    """The most that an argument of this name may be, and its unit."""
    pixels = model_limits.pixels or limits.PIXELS
    by_pattern = {
        r"(^|_)steps$": (model_limits.steps or limits.STEPS, "steps"),
        r"(^|_)frames($|_per_)|(video|frame)_length$": (model_limits.frames or limits.FRAMES, "frames"),
        r"(^|_)(area|pixels)$": (pixels, "pixels a frame"),
        r"(^|_)(resolution|image_size)$": (math.isqrt(pixels), "pixels a side"),
        r"_(width|height)$": (limits.SIDE, "pixels a side"),
        r"(^|_)(duration|seconds)$|_s$": (limits.SECONDS, "seconds"),
        r"_per_prompt$": (model_limits.outputs or limits.OUTPUTS, "outputs"),
        r"(^|_)(len|length|tokens)$": (limits.TOKENS, "tokens"),
    }
    for pattern, limit in by_pattern.items():
        if re.search(pattern, name):
            return limit
    return None
