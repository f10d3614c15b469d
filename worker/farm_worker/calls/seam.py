"""The one place where the farm enters a pipeline: a job that calls its denoiser is parked, and the loop answers."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls import job_thread

PLAIN = (bool, int, float, str, type(None))
_here = threading.local()


@dataclass(frozen=True)
class Denoiser:
    name: str
    kind: str
    forward: Callable[..., Any]
    positional: list[str]
    device_type: str


@dataclass(frozen=True)
class Call:
    denoiser: Denoiser
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None

    def run(self) -> Any:
        work = partial(self.denoiser.forward, *self.args, **self.kwargs)
        return job_thread.LoopCall(work, self.denoiser.device_type, self.autocast).run()

    def with_arguments(self, **changed: Any) -> Self:
        return replace(self, kwargs=self.kwargs | changed)

    def with_leaves(self, leaves: list[Any]) -> Self:
        args, kwargs = pytree.tree_unflatten(leaves, self.flat[1])
        return replace(self, args=args, kwargs=kwargs)

    @cached_property
    def flat(self) -> tuple[list[Any], pytree.TreeSpec]:
        return pytree.tree_flatten((self.args, self.kwargs))

    @cached_property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.flat[0] if isinstance(leaf, torch.Tensor)]

    @property
    def is_plain(self) -> bool:
        """Any other argument, such as a cache of keys and values, could be changed by the call."""
        return all(isinstance(leaf, (torch.Tensor, *PLAIN)) for leaf in self.flat[0])

    @cached_property
    def size(self) -> tuple[str, tuple[int, ...]]:
        """What its cost mostly depends on."""
        return self.denoiser.name, tuple(self.tensors[0].shape) if self.tensors else ()

    @property
    def timestep(self) -> Any:
        return (dict(zip(self.denoiser.positional, self.args, strict=False)) | self.kwargs).get("timestep")


Ask = Callable[[Call], Any]


@contextmanager
def answered_by(helper: Callable[[Call, Ask], Any]) -> Iterator[None]:
    """On this thread, calls go to the helper first, along with the way to ask further."""
    further = getattr(_here, "ask", _park)
    _here.ask = lambda call: helper(call, further)
    try:
        yield
    finally:
        _here.ask = further


def _park(call: Call) -> Any:
    job = job_thread.current()
    return job.park(call) if job else call.denoiser.forward(*call.args, **call.kwargs)


@dataclass(frozen=True)
class Pause:
    until: Callable[[], bool]


def pause(until: Callable[[], bool]) -> None:
    """Give the GPU to other jobs until something holds."""
    if (job := job_thread.current()) and not until():
        job.park(Pause(until))


def step_aside() -> None:
    """Before a job's own heavy work, which can then go on while the others' next call runs."""
    if job := job_thread.current():
        job.park(Pause(lambda: True))


def install(name: str, module: torch.nn.Module, device: torch.device) -> None:
    """This wraps `_call_impl`, since offload hooks replace `forward` and modular pipelines read its signature."""
    positional = list(inspect.signature(module.forward).parameters)
    denoiser = Denoiser(name, type(module).__name__, module._call_impl, positional, device.type)

    def parking(*args: Any, **kwargs: Any) -> Any:
        return getattr(_here, "ask", _park)(Call(denoiser, args, kwargs, job_thread.autocast_mode(device.type)))

    vars(module)["_call_impl"] = parking
