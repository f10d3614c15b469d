"""The engine's own render, which tells a broken worker from a run of bad jobs. No user's input reaches it."""

from collections.abc import Callable

import torch

from farm.spec.memory_mode import MemoryMode
from farm_worker import blame
from farm_worker.calls import faults
from farm_worker.calls.batch_sizer import BatchSizer
from farm_worker.calls.job_thread import Finished, JobThread
from farm_worker.calls.journal import Journal
from farm_worker.calls.loop import Loop
from farm_worker.calls.task import Setting, Task
from farm_worker.runners.diffusers.probe import render_sample
from farm_worker.runners.diffusers.resident import Resident

STEPS = 10
"""Enough for a multistep solver to reach its full order, and for both of two experts to run."""


def find_fault(resident: Resident, pulse: Callable[[], None], *, other_jobs: bool) -> str | None:
    """Render a sample at the default quality, between two turns of the jobs. Returns what went wrong, if anything."""
    abilities = resident.card.abilities
    if not (abilities.interleaves or abilities.resumes):
        return find_arithmetic_fault(resident.device)  # the probe's samples never rendered reliably
    setting = Setting("lossless")

    def render() -> None:
        variant = resident.variants[0]
        with resident.model.lent(setting, MemoryMode.NONE, "lossless") as parts:
            sample = render_sample(variant, resident.card, resident.fixed, variant.required, 0, STEPS, parts)
        if not sample.isfinite().all():
            raise FloatingPointError("The worker's own sample came out with non-finite values (NaN).")

    task = Task(JobThread(render, resident.device), Journal(resident.device, 0), setting, alone=True)
    loop = Loop(resident.device, BatchSizer(1), resident.model, lambda text: None)
    loop.tasks.append(task)
    with torch.compiler.set_stance("eager_on_recompile"):
        while loop.turn():
            pulse()
    assert isinstance(task.state, Finished)
    error = task.state.error
    if error is None:
        return None
    faults.raise_if_fatal(error, resident.device)
    refused = isinstance(error, ValueError) and not task.sizes
    crowded_out = other_jobs and blame.is_out_of_memory(error)
    if refused or crowded_out:
        return find_arithmetic_fault(resident.device)
    return blame.describe(error)


def find_arithmetic_fault(device: torch.device) -> str | None:
    """Compare a product of small integers, which every precision gives exactly, with integer arithmetic."""
    matrix = torch.randint(-4, 5, (128, 128), generator=torch.Generator().manual_seed(0))
    on_device = matrix.to(device, torch.float32)
    if torch.equal((on_device @ on_device).cpu(), (matrix @ matrix).float()):
        return None
    return "The device multiplied two matrices wrongly. Check the driver and the card."
