"""The one place where the farm enters a model: a job that calls a denoiser is suspended, and the loop answers."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls import job_thread
from farm_worker.calls.call import Call, Denoiser
from farm_worker.calls.steps import Steps

Ask = Callable[[Call], Any]
Interceptor = Callable[[Call, Ask], Any]
"""Answers a call itself, or asks further."""

_steps: ContextVar[Steps | None] = ContextVar("steps", default=None)
_ask: ContextVar[Ask | None] = ContextVar("ask", default=None)


def install(name: str, module: torch.nn.Module, device: torch.device) -> None:
    """Turn a job's calls of a module into `Call`s. Outside a job, the module runs as before.

    This wraps `_call_impl`, since offload hooks replace `forward`, and modular pipelines read its signature.
    """
    _, *parameter_names = inspect.signature(type(module).forward).parameters
    denoiser = Denoiser(name, type(module).__name__, tuple(parameter_names), device.type)
    run_directly: Callable[..., Any] = module._call_impl

    def intercept(*args: Any, **kwargs: Any) -> Any:
        if job_thread.current() is None:
            return run_directly(*args, **kwargs)
        steps = _steps.get() or Steps()
        ordinal = steps.count_call((name, _first_shape([*args, *kwargs.values()])))
        call = Call(denoiser, args, kwargs, job_thread.autocast_mode(device.type), steps.position, ordinal)
        return (_ask.get() or _ask_the_loop)(call)

    vars(module)["_call_impl"] = intercept


@contextmanager
def following(steps: Steps) -> Iterator[None]:
    """Have this thread's calls take their position from `steps`."""
    token = _steps.set(steps)
    try:
        yield
    finally:
        _steps.reset(token)


@contextmanager
def intercepted_by(interceptor: Interceptor) -> Iterator[None]:
    """Send this thread's calls to an interceptor first.

    The one that was entered last is asked first.
    """
    further = _ask.get() or _ask_the_loop
    token = _ask.set(lambda call: interceptor(call, further))
    try:
        yield
    finally:
        _ask.reset(token)


def _first_shape(arguments: list[Any]) -> torch.Size | None:
    for argument in arguments:
        for leaf in pytree.tree_iter(argument):
            if isinstance(leaf, torch.Tensor):
                return leaf.shape
    return None


def _ask_the_loop(call: Call) -> Any:
    job = job_thread.current()
    assert job, "only a job's thread makes calls"
    return job.suspend(call)
