"""Calls standard and modular pipelines alike, each time on a private copy that shares the weights."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import diffusers
from diffusers.guiders.guider_utils import BaseGuidance

from farm_worker.runners.diffusers.load import Pipeline

Arguments = dict[str, inspect.Parameter]
SHIFT = "flow_shift"
"""Other servers take this with each request, although it is the scheduler's."""
SHIFT_SETTINGS = ("flow_shift", "shift")


def is_modular(pipeline: Pipeline) -> bool:
    return isinstance(pipeline, diffusers.ModularPipeline)


def _argument(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _shift_setting(pipeline: Pipeline) -> str | None:
    """A scheduler's config also keeps the settings of the one that it replaced, which it ignores."""
    if (scheduler := getattr(pipeline, "scheduler", None)) is None:
        return None
    own = {name: scheduler.config.get(name) for name in inspect.signature(type(scheduler)).parameters}
    if own.get("use_dynamic_shifting") or not own.get("use_flow_sigmas", True):
        return None
    return next((name for name in SHIFT_SETTINGS if name in own), None)


def arguments(pipeline: Pipeline) -> Arguments:
    if is_modular(pipeline):
        taken = _modular_arguments(pipeline)
    else:
        taken = dict(inspect.signature(pipeline.__call__).parameters)
    if SHIFT not in taken and (setting := _shift_setting(pipeline)):
        taken[SHIFT] = _argument(SHIFT, float, pipeline.scheduler.config[setting])
    return taken


def _modular_arguments(pipeline: Pipeline) -> Arguments:
    taken = {}
    for wanted in filter(lambda wanted: wanted.name, pipeline._blocks.inputs):
        default = getattr(pipeline, f"default_{wanted.name}", None) if wanted.default is None else wanted.default
        annotation = wanted.type_hint or (inspect.Parameter.empty if default is not None else Any)
        required = wanted.required and default is None
        taken[wanted.name] = _argument(wanted.name, annotation, inspect.Parameter.empty if required else default)
    guider = getattr(pipeline, "guider", None)
    if guider and "guidance_scale" in guider.config and "guidance_scale" not in taken:
        taken["guidance_scale"] = _argument("guidance_scale", float, guider.config.guidance_scale)
    return taken


def call(
    pipeline: Pipeline, given: dict[str, Any], progress_bar: Callable[..., Any], **parts: Any
) -> Mapping[str, Any]:
    """The copy has its own solver state, and can't reset the model under other jobs as it ends."""
    clone, given = copy.copy(pipeline), dict(given)
    stateful = (diffusers.SchedulerMixin, BaseGuidance)
    own = copy.deepcopy({name: part for name, part in vars(pipeline).items() if isinstance(part, stateful)})
    vars(clone).update(own | parts, maybe_free_model_hooks=lambda: None, progress_bar=progress_bar)
    if SHIFT in given and (setting := _shift_setting(pipeline)):
        vars(clone)["scheduler"] = clone.scheduler.from_config(clone.scheduler.config, **{setting: given.pop(SHIFT)})
    if not is_modular(pipeline):
        result: Mapping[str, Any] = clone(**given)
        return result
    clone._blocks = pipeline.blocks
    for block in _nested(clone._blocks):
        block.progress_bar = progress_bar
    if "guidance_scale" in given and all(wanted.name != "guidance_scale" for wanted in clone._blocks.inputs):
        vars(clone)["guider"] = clone.guider.new(guidance_scale=given.pop("guidance_scale"))
    return dict(clone(**given).values)


def _nested(block: Any) -> Iterator[Any]:
    yield block
    for inner in getattr(block, "sub_blocks", {}).values():
        yield from _nested(inner)
