"""Calls standard and modular pipelines alike, each time on a private copy that shares the weights."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import diffusers
import torch
from diffusers.guiders.guider_utils import BaseGuidance
from tqdm import tqdm

from farm.spec.errors import InvalidRequest
from farm_worker.calls.steps import Steps
from farm_worker.runners.diffusers import host_timesteps, schedulers
from farm_worker.runners.diffusers.load import Pipeline
from farm_worker.runners.diffusers.schedulers import SHIFT, Scheduler

Parameters = dict[str, inspect.Parameter]
SCHEDULER = "scheduler"
STEPS = "num_inference_steps"
STATEFUL = (diffusers.SchedulerMixin, BaseGuidance)


def is_modular(pipeline: Pipeline) -> bool:
    return isinstance(pipeline, diffusers.ModularPipeline)


def parameters_taken(pipeline: Pipeline) -> Parameters:
    """What `call` takes for a pipeline."""
    if is_modular(pipeline):
        taken = _modular_parameters(pipeline)
    else:
        taken = dict(inspect.signature(pipeline.__call__).parameters)
    scheduler = getattr(pipeline, "scheduler", None)
    if scheduler is None:
        return taken
    if schedulers.has_schedule(scheduler):
        if STEPS in taken:
            taken[STEPS] = _keyword(STEPS, int, scheduler.num_inference_steps)
        return {name: parameter for name, parameter in taken.items() if name not in ("timesteps", "sigmas")}
    if SHIFT not in taken and (shift := schedulers.shift_of(scheduler)):
        taken[SHIFT] = _keyword(SHIFT, float, shift)
    if schedulers.choices(pipeline):
        taken[SCHEDULER] = _keyword(SCHEDULER, str, None)
    return taken


def call(
    pipeline: Pipeline,
    arguments: Mapping[str, Any],
    steps: Steps,
    stand_ins: Mapping[str, Any],
    device: torch.device,
    before_steps: Callable[[Any], None] = lambda scheduler: None,
) -> Mapping[str, Any]:
    """Call a copy that has its own solver state, and that can't reset the model under other jobs as it ends.

    `before_steps` is given the scheduler, once the prompt is encoded and the schedule is set.
    """
    arguments = dict(arguments)
    private: Pipeline = copy.copy(pipeline)
    private.__class__ = _running_on(device, pipeline.__class__)
    stateful = {name: part for name, part in vars(pipeline).items() if isinstance(part, STATEFUL)}
    private.__dict__.update(copy.deepcopy(stateful), **stand_ins, maybe_free_model_hooks=lambda: None)
    scheduler = getattr(private, "scheduler", None)
    if scheduler is not None:
        scheduler = _scheduler_for(private, arguments)
        host_timesteps.read_on_host(scheduler)
        private.__dict__.update(scheduler=scheduler)
    progress_bar = partial(_open_bar, steps, partial(before_steps, scheduler))
    private.__dict__.update(progress_bar=progress_bar)
    if is_modular(pipeline):
        return _call_modular(private, arguments, progress_bar)
    result: Mapping[str, Any] = private(**arguments)
    return result


@cache
def _running_on(device: torch.device, stock: Any) -> Any:
    """A subclass of the same name that knows its device. Diffusers looks through every layer each time it is asked."""
    return type(stock.__name__, (stock,), {"_execution_device": device, "__module__": stock.__module__})


def _scheduler_for(private: Pipeline, arguments: dict[str, Any]) -> Scheduler:
    """The scheduler of one call. This takes the arguments that are the scheduler's out of `arguments`."""
    scheduler = private.scheduler
    if schedulers.has_schedule(scheduler):
        if STEPS in arguments:  # a sample asks for fewer
            arguments[STEPS] = scheduler.num_inference_steps
        schedulers.draw_noise_from(arguments["generator"], scheduler)
        return scheduler
    name = arguments.pop(SCHEDULER, None)
    if name:
        scheduler = schedulers.chosen(scheduler, schedulers.choices(private)[name])
    if SHIFT in arguments and schedulers.shift_of(scheduler):
        scheduler = schedulers.shifted(scheduler, arguments.pop(SHIFT))
    if name:
        if arguments.get("eta") and not schedulers.takes_eta(scheduler):
            raise InvalidRequest(f"params.eta: It has no effect with {name}. Leave it out.")
        schedulers.draw_noise_from(arguments["generator"], scheduler)
    return scheduler


def _call_modular(private: Pipeline, arguments: dict[str, Any], progress_bar: Callable[..., Any]) -> dict[str, Any]:
    private._blocks = private.blocks  # the property makes a deep copy
    for block in _nested_blocks(private._blocks):
        block.progress_bar = progress_bar
    blocks_take_guidance = any(wanted.name == "guidance_scale" for wanted in private._blocks.inputs)
    if "guidance_scale" in arguments and not blocks_take_guidance:
        private.__dict__["guider"] = private.guider.new(guidance_scale=arguments.pop("guidance_scale"))
    return dict(private(**arguments).values)


def _nested_blocks(block: Any) -> Iterator[Any]:
    yield block
    for inner in getattr(block, "sub_blocks", {}).values():
        yield from _nested_blocks(inner)


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _modular_parameters(pipeline: Pipeline) -> Parameters:
    taken = {}
    for wanted in pipeline._blocks.inputs:
        if not wanted.name:
            continue
        default = wanted.default
        if default is None:
            default = getattr(pipeline, f"default_{wanted.name}", None)
        annotation = wanted.type_hint or (Any if default is None else inspect.Parameter.empty)
        if wanted.required and default is None:
            default = inspect.Parameter.empty
        taken[wanted.name] = _keyword(wanted.name, annotation, default)
    guider = getattr(pipeline, "guider", None)
    if guider and "guidance_scale" in guider.config and "guidance_scale" not in taken:
        taken["guidance_scale"] = _keyword("guidance_scale", float, guider.config.guidance_scale)
    return taken


def _open_bar(
    steps: Steps,
    before_steps: Callable[[], None],
    iterable: Iterable[Any] | None = None,
    total: int | None = None,
) -> "StepBar":
    """Stands in for `progress_bar`, which a pipeline calls once its schedule is set."""
    before_steps()
    items = None if iterable is None else list(iterable)
    steps.begin((total or 0) if items is None else len(items))
    return StepBar(items, steps)


def has_finite_schedule(scheduler: Any) -> bool:
    schedules = [getattr(scheduler, name, None) for name in ("timesteps", "sigmas")]
    return all(values.isfinite().all() for values in schedules if isinstance(values, torch.Tensor))


class StepBar(tqdm):  # type: ignore[misc]
    """A silent progress bar that counts steps."""

    monitor_interval = 0

    def __init__(self, items: list[Any] | None, steps: Steps) -> None:
        super().__init__(items, disable=True)
        self._steps = steps

    def update(self, n: int = 1) -> None:
        self._steps.advance(n)

    def __iter__(self) -> Iterator[Any]:
        for item in self.iterable:
            yield item
            self._steps.advance()
