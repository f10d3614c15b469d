"""The scheduler that one call runs with: the model's own or a request's choice, with its shift or a fixed schedule."""

import copy
import inspect
from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any, NamedTuple

import diffusers
import numpy as np
import torch

from farm.spec.card import Options
from farm.spec.errors import InvalidRequest
from farm_worker.runners.runner import InvalidModel

Scheduler = Any
"""One of diffusers', which share no typed interface."""

SHIFT = "flow_shift"
"""Other servers take this with each request, although it is the scheduler's."""
SHIFT_SETTINGS = ("flow_shift", "shift")
LEAST_SHIFT = 0.001
MOST_SHIFT = 1000
"""Beyond these, the noise levels run together, and a solver divides by their differences."""
NO_RESPACING = {"use_karras_sigmas": False, "use_exponential_sigmas": False, "use_beta_sigmas": False}
NO_SHIFT = {"shift": 1.0, "flow_shift": 1.0, "use_dynamic_shifting": False, "shift_terminal": None}


class Choice(NamedTuple):
    class_name: str
    settings: dict[str, Any] = {}


DPMPP_2M = {"algorithm_type": "dpmsolver++", "solver_order": 2, "solver_type": "midpoint"}
DPMPP_2M_SDE = DPMPP_2M | {"algorithm_type": "sde-dpmsolver++"}
KARRAS = {"use_karras_sigmas": True}
FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}

# The names are ComfyUI's: the sampler, and then the spacing if it is not the model's usual one.
DIFFUSION_CHOICES = {
    "euler": Choice("EulerDiscreteScheduler"),
    "euler_karras": Choice("EulerDiscreteScheduler", KARRAS),
    "euler_ancestral": Choice("EulerAncestralDiscreteScheduler"),
    "dpmpp_2m": Choice("DPMSolverMultistepScheduler", DPMPP_2M),
    "dpmpp_2m_karras": Choice("DPMSolverMultistepScheduler", DPMPP_2M | KARRAS),
    "dpmpp_2m_sde": Choice("DPMSolverMultistepScheduler", DPMPP_2M_SDE),
    "dpmpp_2m_sde_karras": Choice("DPMSolverMultistepScheduler", DPMPP_2M_SDE | KARRAS),
    "uni_pc": Choice("UniPCMultistepScheduler", {"solver_type": "bh2"}),
    "ddim": Choice("DDIMScheduler", {"clip_sample": False}),
    "lcm": Choice("LCMScheduler", {"clip_sample": False}),
}
FLOW_CHOICES = {
    "euler": Choice("FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": False}),
    "lcm": Choice("FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": True}),
}
WAN_CHOICES = FLOW_CHOICES | {
    "uni_pc": Choice("UniPCMultistepScheduler", FLOW | {"solver_type": "bh2"}),
    "dpmpp_2m": Choice("DPMSolverMultistepScheduler", FLOW | DPMPP_2M),
}
"""Most other flow pipelines use methods or arguments that only the Euler scheduler has."""


def choices(pipeline: Any) -> dict[str, Choice]:
    """The schedulers that a pipeline can be driven by, under the names that requests give."""
    own = getattr(pipeline, "scheduler", None)
    if own is None:
        return {}
    if type(pipeline).__name__.startswith("Wan") and _is_flow(own):
        return WAN_CHOICES
    if isinstance(own, diffusers.FlowMatchEulerDiscreteScheduler):
        return {} if own.config.invert_sigmas else FLOW_CHOICES  # `lcm` would add noise the wrong way
    declared = inspect.signature(type(pipeline)).parameters.get("scheduler")
    takes_any = declared is not None and "KarrasDiffusionSchedulers" in str(declared.annotation)
    # An SDXL pipeline may hold a model that was trained by EDM's noise levels, which these can't follow.
    has_betas = "beta_schedule" in _settings(own) and not _is_flow(own)
    return DIFFUSION_CHOICES if takes_any and has_betas else {}


def chosen(own: Scheduler, choice: Choice) -> Scheduler:
    """Another scheduler for the same model. It keeps the model's noise levels and shift."""
    shift = shift_of(own)
    shifts = dict.fromkeys(SHIFT_SETTINGS, shift) if shift else {}
    return _remade(own, getattr(diffusers, choice.class_name), NO_RESPACING | shifts | choice.settings)


def shift_of(scheduler: Scheduler) -> float | None:
    """Its shift, if it has one that takes effect."""
    settings = _settings(scheduler)
    if settings.get("use_dynamic_shifting") or not settings.get("use_flow_sigmas", True):
        return None
    return next((settings[name] for name in SHIFT_SETTINGS if name in settings), None)


def shifted(scheduler: Scheduler, shift: float) -> Scheduler:
    if not LEAST_SHIFT <= shift <= MOST_SHIFT:
        raise InvalidRequest(f"params.{SHIFT}: Give a value from {LEAST_SHIFT} to {MOST_SHIFT}.")
    return _remade(scheduler, type(scheduler), dict.fromkeys(SHIFT_SETTINGS, shift))


def with_schedule(own: Scheduler, options: Options) -> Scheduler:
    """A scheduler that takes the options' timesteps and sigmas, whatever a pipeline asks of it."""
    option = "sigmas" if options.sigmas else "timesteps"
    steps = len(getattr(options, option))
    if options.defaults.get("num_inference_steps", steps) != steps:
        raise InvalidModel(f"{option}: These make {steps} steps. Leave out num_inference_steps.")
    scheduler = _remade(own, type(own), NO_RESPACING | NO_SHIFT)
    schedule = _schedule_arguments(scheduler, options)

    def set_timesteps(
        self: Scheduler,
        num_inference_steps: int | None = None,
        device: torch.device | None = None,
        sigmas: object = None,
        timesteps: object = None,
        **others: object,
    ) -> None:
        type(self).set_timesteps(self, device=device, **copy.deepcopy(schedule))

    _override(scheduler, set_timesteps)
    try:
        scheduler.set_timesteps()
    except (TypeError, ValueError) as error:
        cause = f"{type(own).__name__} can't follow these: {error}"
        raise InvalidModel(f"{option}: {cause}. Set scheduler.name to one that can.") from error
    return scheduler


def has_schedule(scheduler: Scheduler) -> bool:
    """Whether it came from `with_schedule`."""
    return "set_timesteps" in vars(scheduler)


def takes_eta(scheduler: Scheduler) -> bool:
    return "eta" in inspect.signature(scheduler.step).parameters


def draw_noise_from(generator: torch.Generator, scheduler: Scheduler) -> None:
    """Have a scheduler's steps use a job's generator, which many pipelines don't pass on.

    The global one has the same seed, so the first noise that it gave would repeat the starting noise.
    """
    stock = type(scheduler).step
    if "generator" not in inspect.signature(stock).parameters:
        return

    @wraps(stock)
    def step(self: Scheduler, *args: Any, **kwargs: Any) -> Any:
        return type(self).step(self, *args, **kwargs | {"generator": generator})

    _override(scheduler, step)


def _override(scheduler: Scheduler, method: Callable[..., Any]) -> None:
    """Replace a method of one scheduler. A deep copy of it gets the method too, bound to the copy."""
    setattr(scheduler, method.__name__, MethodType(method, scheduler))


def _schedule_arguments(scheduler: Scheduler, options: Options) -> dict[str, Any]:
    """The options' schedule as the scheduler's `set_timesteps` takes it."""
    if not _is_flow(scheduler):
        given: dict[str, Any] = {}
        if options.timesteps:
            given["timesteps"] = [round(timestep) for timestep in options.timesteps]
        if options.sigmas:
            given["sigmas"] = [*options.sigmas, 0.0]
        return given
    sigmas = np.array(options.sigmas or options.timesteps)
    if not options.sigmas:
        sigmas = sigmas / scheduler.config.num_train_timesteps
    if sigmas[0] > 1:
        raise InvalidModel("A flow model's sigmas go up to 1, and its timesteps up to 1000. Give smaller ones.")
    arguments = {"num_inference_steps": len(sigmas), "sigmas": sigmas}
    if options.sigmas and options.timesteps:
        arguments["timesteps"] = options.timesteps
    return arguments


def _is_flow(scheduler: Scheduler) -> bool:
    return type(scheduler).__name__.startswith("FlowMatch") or bool(_settings(scheduler).get("use_flow_sigmas"))


def _settings(scheduler: Scheduler) -> dict[str, Any]:
    """The settings that it reads. Its config also keeps those of a scheduler that it replaced."""
    return {name: scheduler.config.get(name) for name in inspect.signature(type(scheduler)).parameters}


def _remade(scheduler: Scheduler, scheduler_class: Any, changes: dict[str, Any]) -> Scheduler:
    """Make a scheduler from another's config, with those of the changes that the class knows."""
    known = inspect.signature(scheduler_class).parameters
    return scheduler_class.from_config(scheduler.config, **{name: changes[name] for name in changes if name in known})
