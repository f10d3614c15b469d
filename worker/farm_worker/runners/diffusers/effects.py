"""Which of a pipeline's arguments have no effect: always, or without another.

Diffusers would only drop them.
"""

import copy
import math
import re
from collections.abc import Set
from itertools import takewhile
from typing import NamedTuple

from farm_worker.runners.diffusers import schedulers
from farm_worker.runners.diffusers.load import denoiser_config, has_experts
from farm_worker.runners.diffusers.siblings import Sibling, Siblings

GUIDED_ONLY = re.compile(r"negative_\w+|guidance_rescale|guidance_scale_2|cfg_\w+")


class Guidance(NamedTuple):
    argument: str
    threshold: float
    """Guidance is on above this.

    Most pipelines say 1, and Z-Image 0. It is infinite where it is never on.
    """


TRUE_CFG = Guidance("true_cfg_scale", 1)


def ignored(main: Sibling, names: Set[str]) -> list[str]:
    """Those of the names that never have an effect."""
    pipeline = main.pipeline
    found = set()
    # Beside `true_cfg_scale`, `guidance_scale` only feeds an embedding, which a model may lack.
    lacks_embedding = getattr(denoiser_config(pipeline), "guidance_embeds", None) is False
    if pipeline.config.get("is_distilled") or (lacks_embedding and "true_cfg_scale" in main.parameters):
        found.add("guidance_scale")
    if not has_experts(pipeline):
        found.add("guidance_scale_2")
    scheduler = getattr(pipeline, "scheduler", None)
    if scheduler is not None and not schedulers.takes_eta(scheduler):
        found.add("eta")
    if scheduler is not None and schedulers.has_schedule(scheduler):
        found.add("num_inference_steps")
    if not pipeline.config.get("requires_aesthetics_score"):
        found |= {"aesthetic_score", "negative_aesthetic_score"}
    guidance = _guidance(main)
    if guidance and guidance.threshold == math.inf:
        found.update(filter(GUIDED_ONLY.fullmatch, names))
    return sorted(name for name in names if name in found)


def thresholds(main: Sibling, names: Set[str]) -> dict[str, tuple[str, float]]:
    """For each name that acts only with guidance: the argument that turns that on, and the value it must pass."""
    guidance = _guidance(main)
    if guidance is None or guidance.argument not in names or guidance.threshold == math.inf:
        return {}
    return {name: (guidance.argument, guidance.threshold) for name in sorted(names) if GUIDED_ONLY.fullmatch(name)}


def needs(siblings: Siblings, names: Set[str]) -> dict[str, list[str]]:
    """What only a sibling takes has no effect without the inputs that choose that sibling."""
    found = {}
    for name in sorted(names - siblings.main.parameters.keys() - {"width", "height"}):
        taker = next((sibling for sibling in siblings.choices if name in sibling.parameters), None)
        if taker and (others := taker.required_inputs - {name}):
            found[name] = sorted(others)
    if _guidance(siblings.main) == TRUE_CFG:
        found["true_cfg_scale"] = ["negative_prompt"]
    return found


def _guidance(main: Sibling) -> Guidance | None:
    if not hasattr(type(main.pipeline), "do_classifier_free_guidance"):
        return TRUE_CFG if TRUE_CFG.argument in main.parameters else None

    def is_off(scale: float) -> bool:
        trial = copy.copy(main.pipeline)
        vars(trial)["_guidance_scale"] = scale
        # The property raises AttributeError if it reads other arguments too.
        return not getattr(trial, "do_classifier_free_guidance", True)

    off_at = list(takewhile(is_off, (0, 1, math.inf)))
    return Guidance("guidance_scale", off_at[-1]) if off_at else None
