"""Holds a pipeline's own arguments to the limits of the fields that they could stand in for.

A card gives only an argument's type, so its name has to say what it counts.
"""

import math
import re
from typing import Any

from farm.spec import limits
from farm.spec.card import Limits
from farm.spec.values import refused

SCHEDULE = re.compile(r"(.*_)?(timesteps|sigmas)")
"""A list with one item for each step."""


def check_params(params: dict[str, Any], model_limits: Limits) -> None:
    """Refuse an argument that asks for more than a request's own fields may."""
    for name, value in params.items():
        if isinstance(value, list) and SCHEDULE.fullmatch(name):
            _check(name, len(value), model_limits.steps or limits.STEPS, "steps")
        elif isinstance(value, int | float) and (limit := _limit_of(name, model_limits)):
            _check(name, value, *limit)


def _check(name: str, amount: float, most: int, unit: str) -> None:
    if amount > most:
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
        r"(^|_)max_(\w+_)?(length|tokens)$": (limits.PROMPT_CHARACTERS, "tokens"),
    }
    for pattern, limit in by_pattern.items():
        if re.search(pattern, name):
            return limit
    return None
