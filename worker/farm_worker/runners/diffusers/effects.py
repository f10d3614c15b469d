"""Which of a pipeline's arguments have no effect: always, or without another. Diffusers would only drop them."""

import copy
import inspect
import math
import re
from collections.abc import Set
from itertools import takewhile

from farm_worker.runners.diffusers.load import denoiser_config, has_experts
from farm_worker.runners.diffusers.variants import Variant

GUIDED_ONLY = re.compile(r"negative_\w+|guidance_rescale|guidance_scale_2|cfg_\w+")


def _guidance(main: Variant) -> tuple[str, float] | None:
    """The argument that turns guidance on, and the value that it must pass. Most pipelines say 1, and Z-Image 0."""
    if not hasattr(type(main.pipeline), "do_classifier_free_guidance"):
        return ("true_cfg_scale", 1) if "true_cfg_scale" in main.arguments else None

    def is_off(scale: float) -> bool:
        vars(twin := copy.copy(main.pipeline))["_guidance_scale"] = scale
        return not getattr(twin, "do_classifier_free_guidance", True)  # which fails if it reads other arguments too

    off = list(takewhile(is_off, (0, 1, math.inf)))
    return ("guidance_scale", off[-1]) if off else None


def ignored(main: Variant, names: Set[str]) -> list[str]:
    """Beside `true_cfg_scale`, `guidance_scale` only feeds an embedding, which a model may lack."""
    pipeline, guidance = main.pipeline, _guidance(main)
    embeds = getattr(denoiser_config(pipeline), "guidance_embeds", None)
    step = getattr(getattr(pipeline, "scheduler", None), "step", None)
    rules = {
        "guidance_scale": ("true_cfg_scale" in main.arguments and embeds is False)
        or pipeline.config.get("is_distilled"),
        "guidance_scale_2": not has_experts(pipeline),
        "eta": step and "eta" not in inspect.signature(step).parameters,
        r"(negative_)?aesthetic_score": not pipeline.config.get("requires_aesthetics_score"),
        GUIDED_ONLY.pattern: guidance and guidance[1] == math.inf,
    }
    return sorted(name for name in names if any(so and re.fullmatch(rule, name) for rule, so in rules.items()))


def thresholds(main: Variant, names: Set[str]) -> dict[str, tuple[str, float]]:
    guidance = _guidance(main)
    if guidance is None or guidance[0] not in names or guidance[1] == math.inf:
        return {}
    return dict.fromkeys(sorted(filter(GUIDED_ONLY.fullmatch, names)), guidance)


def needs(variants: list[Variant], names: Set[str]) -> dict[str, list[str]]:
    """What only a sibling takes has no effect without the inputs that choose that sibling."""
    found = {}
    for name in sorted(names - variants[0].arguments.keys() - {"width", "height"}):
        required = next((variant.required for variant in variants if name in variant.arguments), frozenset[str]())
        found[name] = sorted(required - {name})
    if _guidance(variants[0]) == ("true_cfg_scale", 1):
        found["true_cfg_scale"] = ["negative_prompt"]
    return {name: wanted for name, wanted in found.items() if wanted}
