"""The engine's own render, which tells a broken worker from a run of bad jobs.

No user's input reaches it.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from farm_worker import blame
from farm_worker.calls.batch_sizer import BatchSizer
from farm_worker.calls.device import find_arithmetic_fault, raise_if_fatal
from farm_worker.calls.job_thread import Finished, JobThread
from farm_worker.calls.journal import Journal
from farm_worker.calls.loop import Loop
from farm_worker.calls.task import Task
from farm_worker.engine.loaded_model import LoadedModel
from farm_worker.engine.probe import SAMPLES, render_sample
from farm_worker.sharing import Sharing
from farm_worker.speed.recipe import Recipe

SAMPLE = replace(SAMPLES[0], steps=10)
"""It has enough steps for a multistep solver to reach its full order, and for both of two experts to run."""


def find_fault(model: LoadedModel, pulse: Callable[[], None], *, beside_jobs: bool) -> str | None:
    """Render a sample at the default quality, between two turns of the jobs. Returns what went wrong, if anything.

    Where a failure would prove nothing, it tests the device's arithmetic instead.
    """
    abilities = model.card.abilities
    if not (abilities.interleaves or abilities.resumes):  # the probe's samples never rendered reliably
        return find_arithmetic_fault(model.device)
    task = _render(model, pulse)
    assert isinstance(task.state, Finished)
    error = task.state.error
    if error is None:
        return None
    raise_if_fatal(error, model.device)
    refused = isinstance(error, ValueError) and not task.workloads
    crowded_out = beside_jobs and blame.is_out_of_memory(error)
    if refused or crowded_out:
        return find_arithmetic_fault(model.device)
    return blame.describe(error)


def _render(model: LoadedModel, pulse: Callable[[], None]) -> Task[Recipe]:
    """Run on the compiled code that there is, but compile nothing.

    A job that is alone captures no CUDA graph.
    """
    usual = model.recipes.resolve("lossless", model.card.abilities)
    recipe = replace(usual, sharing=Sharing.ALONE, verifies=False)

    def render() -> None:
        with model.rendering(recipe):
            values = render_sample(model.runner, SAMPLE, recipe)
        if not values.isfinite().all():
            raise FloatingPointError("The worker's own sample came out with non-finite values (NaN).")

    task = Task(JobThread(render, model.device), Journal(model.device), recipe)
    loop: Loop[Recipe] = Loop(model.device, BatchSizer(1), model.executor)
    loop.tasks.append(task)
    with torch.compiler.set_stance("eager_on_recompile"):
        while loop.turn():
            pulse()
    return task
