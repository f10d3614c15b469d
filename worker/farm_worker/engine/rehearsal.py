"""Compiles and verifies a model while the engine is idle, by rendering again a job that ran uncompiled.

It runs on the engine's own thread. Torch's compiler changes process-wide state, such as the random
generators', so it can't run beside a job. Instead it gives way between two graphs.
"""

from collections.abc import Callable

import structlog

from farm.spec.plan import make_plan
from farm.spec.request import JobRequest
from farm_worker import blame
from farm_worker.calls import seam
from farm_worker.calls.batch_sizer import BatchSizer
from farm_worker.calls.device import raise_if_fatal
from farm_worker.calls.job_thread import Finished, JobThread, Stopped
from farm_worker.calls.journal import Journal
from farm_worker.calls.loop import Loop
from farm_worker.calls.steps import Steps
from farm_worker.calls.task import Task
from farm_worker.engine.loaded_model import LoadedModel
from farm_worker.runners.runner import WindowRequest
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.regions import before_each_compile

log = structlog.get_logger()


def rehearse(model: LoadedModel, is_wanted: Callable[[], bool]) -> None:
    """Go on until the model is compiled, which ends its cold start, or until the engine `is_wanted` for other work.

    The next rehearsal starts from the top, and finds the code that this one compiled.
    """
    request = model.cold_start.to_rehearse
    if request is None or not model.on_device or is_wanted():
        return

    def give_way() -> None:
        if is_wanted():
            raise Stopped

    task = _task_for(model, request)
    loop: Loop[Recipe] = Loop(model.device, BatchSizer(1), model.executor)
    loop.tasks.append(task)
    try:
        with before_each_compile(give_way):
            while loop.turn():
                give_way()
    except Stopped:
        loop.interrupt(task, Stopped())
    assert isinstance(task.state, Finished)
    error = task.state.error
    if isinstance(error, Stopped):
        return
    model.cold_start.end()
    if error:  # the next job compiles for itself
        raise_if_fatal(error, model.device)
        log.info("rehearsal_failed", cause=blame.describe(error))


def _task_for(model: LoadedModel, request: JobRequest) -> Task[Recipe]:
    """It goes without the job's inputs and LoRAs, whose files may be gone."""
    recipe = model.recipes.resolve(request.quality, model.card.abilities)

    def render() -> None:
        plan = make_plan(request, model.card)
        window = WindowRequest(request, plan.window(0), plan.width, plan.height, seed=0, inputs={}, history=None)
        steps = Steps()
        with model.rendering(recipe), seam.following(steps):
            model.runner.render(window, recipe, steps)

    return Task(JobThread(render, model.device), Journal(model.device), recipe)
