"""Keeps DDIM's and PNDM's steps from waiting for the GPU.

They look each timestep up in a table on the host. Reading one from the GPU waits for the whole call
before it, and the GPU then idles while every job of the batch takes its step.
"""

from functools import cache, wraps
from typing import Any

import diffusers
from torch import Tensor

from farm_worker.runners.diffusers.schedulers import Scheduler


def read_on_host(scheduler: Scheduler) -> None:
    """Have one job's scheduler step by a copy of its timesteps, if it is of those kinds. Results are the same."""
    if type(scheduler) in (diffusers.DDIMScheduler, diffusers.PNDMScheduler):
        scheduler.__class__ = _reading_on_host(scheduler.__class__)


@cache
def _reading_on_host(stock: Any) -> Any:
    """A subclass of the same name, whose methods keep the signatures that pipelines inspect."""

    @wraps(stock.set_timesteps)
    def set_timesteps(self: Scheduler, *args: Any, **kwargs: Any) -> None:
        stock.set_timesteps(self, *args, **kwargs)
        self.timesteps_with_copy = (self.timesteps, self.timesteps.cpu())

    @wraps(stock.step)
    def step(self: Scheduler, model_output: Tensor, timestep: Any, *args: Any, **kwargs: Any) -> Any:
        if self.timesteps_with_copy and isinstance(timestep, Tensor):
            timestep = _from_copy(timestep, *self.timesteps_with_copy)
        return stock.step(self, model_output, timestep, *args, **kwargs)

    return type(stock.__name__, (stock,), {"set_timesteps": set_timesteps, "step": step, "timesteps_with_copy": None})


def _from_copy(timestep: Tensor, timesteps: Tensor, copy: Tensor) -> Tensor:
    """The copy's element if the timestep is a view of one of `timesteps`, and otherwise the timestep itself."""
    is_view = timestep.ndim == 0 and timestep.untyped_storage() is timesteps.untyped_storage()
    place = timestep.storage_offset() - timesteps.storage_offset()
    if is_view and timesteps.is_contiguous() and 0 <= place < len(copy):
        return copy[place]
    return timestep
