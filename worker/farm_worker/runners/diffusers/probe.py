"""Proves, on tiny renders, what a pipeline can do at the seam without its results changing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import structlog
import torch
from PIL import Image

from farm.spec.card import Abilities, Card
from farm.spec.memory_mode import MemoryMode
from farm.spec.plan import call_frames
from farm_worker import blame
from farm_worker.calls import faults
from farm_worker.calls.batch_sizer import BatchSizer
from farm_worker.calls.job_thread import Finished, JobThread
from farm_worker.calls.journal import Journal, ModelConfig
from farm_worker.calls.loop import Loop
from farm_worker.calls.seam import Call
from farm_worker.calls.steps import Steps
from farm_worker.calls.task import Setting, Task
from farm_worker.engine.render.frames import frames_of, sound_of
from farm_worker.runners.diffusers import calling
from farm_worker.runners.diffusers.describe import UNPROVEN
from farm_worker.runners.diffusers.model import Model
from farm_worker.runners.diffusers.parameters import LENGTH_ARGUMENTS
from farm_worker.runners.diffusers.variants import Variant

JOBS = [("a red circle moving left", 3), ("a blue square moving up", 2)]
STACKED_TOLERANCE = 0.05
"""Relative L2 on the frames. Half-precision rounding stays well under it; a mixed-up row is far beyond."""
log = structlog.get_logger()

Render = Callable[[int], torch.Tensor]


class Greedy(BatchSizer):
    """Stacks whatever the timings say, until that fails."""

    def batch_size(self, size: object) -> int:
        return 1 if self._ceilings else len(JOBS)


class Stock:
    """The model as it was loaded, whatever the quality."""

    def adopt(self, setting: Setting) -> None:
        return

    def launch(self, call: Call, short: bool) -> Callable[[], Any]:
        output = call.run()
        return lambda: output


def probe(variant: Variant, card: Card, fixed: dict[str, Any], model: Model, device: torch.device) -> Abilities:
    """A pipeline that fails here still renders: one job at a time, and from the top after a crash.

    Given a picture, some denoisers keep a cache of it from call to call, so a picture that is optional is tried too.
    """
    with model.lent(Setting(), MemoryMode.NONE, "exact"):
        found = _try(partial(render_sample, variant, card, fixed, variant.required), device)
        if found.resumes and "image" in variant.inputs.keys() - variant.required:
            pictured = _try(partial(render_sample, variant, card, fixed, variant.required | {"image"}), device)
            return found.model_copy(update={"resumes": pictured.resumes or not pictured.interleaves})
    return found


def _try(render: Render, device: torch.device) -> Abilities:
    try:
        plain = [render(job) for job in range(len(JOBS))]
        recorded: list[ModelConfig] = []

        def keep(first_call: int, entries: list[ModelConfig]) -> bool:
            recorded.extend(entries)
            return True

        journals = [Journal(device, 0) for _ in JOBS]
        journals[0].open(iter(()), keep)
        interleaved = list(_through_loop(render, journals, device, Setting("exact")))
        stacked = list(_through_loop(render, [Journal(device, 0) for _ in JOBS], device, Setting("lossless")))
        journals[0].open(iter(recorded[:-1]), None)
        [(resumed, task)] = _through_loop(render, journals[:1], device, Setting("exact"))
    except Exception as error:  # noqa: BLE001 - a pipeline may refuse a size this small in any way
        faults.raise_if_fatal(error, device)
        log.warning("probe_failed", cause=blame.describe(error))
        return UNPROVEN
    interleaves = all(torch.equal(a, b) for a, (b, _) in zip(plain, interleaved, strict=True))
    close = [
        a.shape == b.shape and (a - b).norm() <= STACKED_TOLERANCE * a.norm() and sharer.max_batch > 1
        for a, (b, sharer) in zip(plain, stacked, strict=True)
    ]
    return Abilities(
        interleaves=interleaves,
        stacks=interleaves and all(close),
        resumes=task.replayed > 0 and torch.equal(plain[0], resumed),
    )


def _through_loop(
    render: Render, journals: list[Journal], device: torch.device, setting: Setting
) -> Iterator[tuple[torch.Tensor, Task]]:
    """Each job's frames, or an empty tensor if it raised. The second job joins a call late."""
    loop = Loop(device, Greedy(len(JOBS)), Stock(), lambda note: None)
    results: dict[int, torch.Tensor] = {}

    def body(job: int) -> None:
        results[job] = render(job)

    tasks = [Task(JobThread(partial(body, job), device), journal, setting) for job, journal in enumerate(journals)]
    for task in tasks:
        loop.tasks.append(task)
        while not task.computed and not isinstance(task.state, Finished):
            loop.turn()
    while loop.turn():
        continue
    return ((results.get(job, torch.empty(0)), task) for job, task in enumerate(tasks))


def render_sample(
    variant: Variant,
    card: Card,
    fixed: dict[str, Any],
    inputs: frozenset[str],
    job: int,
    steps: int | None = None,
    parts: dict[str, Any] | None = None,
) -> torch.Tensor:
    side = card.size_multiple * max(2, -(-64 // card.size_multiple))
    width, height = card.sizes[0] if card.sizes else (side, side)
    prompt, usual_steps = JOBS[job]
    steps = steps or usual_steps
    count = call_frames(2, card.motion) if card.motion else 1
    given = fixed | {"prompt": prompt, "num_inference_steps": steps, "width": width, "height": height}
    given |= {"num_frames": count, "strength": 0.99, "generator": torch.Generator().manual_seed(job)}
    given |= dict.fromkeys(LENGTH_ARGUMENTS, min(1.0, card.sound.seconds)) if card.sound else {}
    for name in inputs:
        picture = Image.new("RGB", (width, height), "gray")
        given[name] = [picture] * count if variant.inputs[name] == "video" else picture
    torch.manual_seed(job)
    result = calling.call(
        variant.pipeline, {name: given[name] for name in given.keys() & variant.arguments}, Steps().bar, **(parts or {})
    )
    return torch.from_numpy(sound_of(result, 0).samples) if card.sound else frames_of(result)
