"""Proves, on tiny renders, what a model can do at the seam without its results changing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import structlog
import torch

from farm.spec.card import Abilities
from farm_worker import blame
from farm_worker.calls import seam
from farm_worker.calls.batch_sizer import BatchSizer, Workload
from farm_worker.calls.device import raise_if_fatal
from farm_worker.calls.executor import StockExecutor
from farm_worker.calls.job_thread import Finished, JobThread
from farm_worker.calls.journal import Journal, JournalEntry
from farm_worker.calls.loop import Loop
from farm_worker.calls.steps import Steps
from farm_worker.calls.task import Task
from farm_worker.runners.runner import UNPROVEN, Runner, Sample
from farm_worker.sharing import Sharing
from farm_worker.speed.recipe import STOCK, Recipe

SAMPLES = (
    Sample("a red circle moving left", steps=3, seed=0),
    Sample("a blue square moving up", steps=2, seed=1),
)
STACKED = Recipe(sharing=Sharing.STACKS_CALLS)
STACKED_TOLERANCE = 0.05
"""Relative L2 on the frames.

Half-precision rounding stays well under it; a mixed-up row is far beyond.
"""
log = structlog.get_logger()


class AlwaysStacking(BatchSizer):
    """Stacks whatever the timings say."""

    def batch_size(self, workload: Workload) -> int:
        return len(SAMPLES)


class Trial(NamedTuple):
    values: torch.Tensor
    """Empty if the render raised."""
    task: Task[Recipe]


def probe(runner: Runner, device: torch.device) -> Abilities:
    """Find out whether a model's jobs can take turns, be stacked and resume.

    A model that fails here still renders: one job at a time, and from the top after a crash.
    """
    with runner.rendering(STOCK):
        abilities = _probe_with(SAMPLES, runner, device)
        if not (abilities.resumes and runner.takes_optional_picture):
            return abilities
        # Given a picture, some denoisers keep a cache of it from call to call.
        pictured = _probe_with([replace(sample, with_optional_picture=True) for sample in SAMPLES], runner, device)
    inconclusive = not pictured.interleaves
    return abilities.model_copy(update={"resumes": pictured.resumes or inconclusive})


def render_sample(runner: Runner, sample: Sample, recipe: Recipe) -> torch.Tensor:
    """A sample's frames, or its sound if it has none."""
    steps = Steps()
    with seam.following(steps):
        output = runner.render_sample(sample, recipe, steps)
    values = output.sound if output.frames is None else output.frames
    assert values is not None, "a sample has frames or sound"
    return values


def _probe_with(samples: Sequence[Sample], runner: Runner, device: torch.device) -> Abilities:
    recorded: list[JournalEntry] = []

    def keep(first_call: int, entries: list[JournalEntry]) -> bool:
        recorded.extend(entries)
        return True

    through_loop = partial(_render_through_loop, runner, device)
    try:
        with torch.no_grad():
            plain = [render_sample(runner, sample, STOCK) for sample in samples]
        interleaved = through_loop(samples, STOCK, lambda journal: journal.open(sink=keep))
        stacked = through_loop(samples, STACKED, Journal.close)
        [resumed] = through_loop(samples[:1], STOCK, lambda journal: journal.open(recorded[:-1]))
    except Exception as error:  # noqa: BLE001 - the boundary of the engine's own job, which a model may refuse
        raise_if_fatal(error, device)
        log.warning("probe_failed", cause=blame.describe(error))
        return UNPROVEN
    interleaves = all(torch.equal(wanted, trial.values) for wanted, trial in zip(plain, interleaved, strict=True))
    stacks = all(_stacked_well(trial, wanted) for wanted, trial in zip(plain, stacked, strict=True))
    resumes = resumed.task.replayed > 0 and torch.equal(plain[0], resumed.values)
    return Abilities(interleaves=interleaves, stacks=interleaves and stacks, resumes=resumes)


def _stacked_well(trial: Trial, wanted: torch.Tensor) -> bool:
    if trial.task.max_batch < 2 or trial.values.shape != wanted.shape:
        return False
    return bool((trial.values - wanted).norm() <= STACKED_TOLERANCE * wanted.norm())


def _render_through_loop(
    runner: Runner,
    device: torch.device,
    samples: Sequence[Sample],
    recipe: Recipe,
    open_first_journal: Callable[[Journal], None],
) -> list[Trial]:
    """Render samples as jobs of one loop. Each joins a call later than the one before."""
    loop: Loop[Recipe] = Loop(device, AlwaysStacking(len(SAMPLES)), StockExecutor(runner.denoisers))
    values: dict[Sample, torch.Tensor] = {}

    def render(sample: Sample) -> None:
        values[sample] = render_sample(runner, sample, recipe)

    tasks = [Task(JobThread(partial(render, sample), device), Journal(device), recipe) for sample in samples]
    open_first_journal(tasks[0].journal)
    for task in tasks:
        loop.tasks.append(task)
        while not task.computed and not isinstance(task.state, Finished):
            loop.turn()
    while loop.turn():
        continue
    return [Trial(values.get(sample, torch.empty(0)), task) for sample, task in zip(samples, tasks, strict=True)]
