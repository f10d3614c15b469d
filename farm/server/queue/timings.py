"""How long jobs take. A job's work is known from its request, and each model's rate from the jobs that it has done."""

from datetime import timedelta

from sqlalchemy import delete, func, select

from farm.server.db import Tx
from farm.server.db.schema import models, timings
from farm.server.fleet import workers
from farm.spec.card import Card
from farm.spec.job import Metrics
from farm.spec.request import JobRequest
from farm.spec.sizes import usual_size

SAMPLES = 9
KEPT = timedelta(days=7)
OTHER_STEPS = 2
"""Encoding the prompt and decoding the frames cost about this many steps."""
# For a request whose model has no card yet.
USUAL_SIDE = 1024
USUAL_STEPS = 30
USUAL_FPS = 16

MODEL_RATE = "(SELECT rate FROM timings t WHERE (t.model, t.shape) = ({model}, ''))"
JOB_SECONDS = f"""(nullif(j.work, 0) * coalesce(
    (SELECT rate FROM timings t WHERE (t.model, t.shape) = (j.model, j.shape)),
    {MODEL_RATE.format(model="j.model")}))"""
EXPECTED = f"SELECT {JOB_SECONDS} / parts FROM jobs j WHERE id = %(job_id)s"
OBSERVE = f"""
INSERT INTO timings AS t (model, shape, latest, rate)
SELECT %(model)s, shape, ARRAY[%(rate)s::float], %(rate)s FROM unnest(%(shapes)s::text[]) shape
ON CONFLICT (model, shape) DO UPDATE SET (latest, rate, observed_at) = (
    SELECT array_agg(sample), percentile_disc(0.5) WITHIN GROUP (ORDER BY sample), now()
    FROM unnest((excluded.latest || t.latest)[:{SAMPLES}]) sample)"""
HELPED_SHAPE = "{shape} on {gpus} GPUs"
"""Its rate is the seconds that a unit of work lasts when so many GPUs share it, and not what that costs."""


def work_of(request: JobRequest, card: Card | None) -> float:
    """A request's work, in megapixels, times frames, times steps."""
    fps = card.motion.fps if card and card.motion else USUAL_FPS
    frames = request.num_frames or (request.duration or 0) * fps or 1
    card_size = usual_size(card) if card else None
    usual_width, usual_height = card_size or (USUAL_SIDE, USUAL_SIDE)
    megapixels = (request.width or usual_width) * (request.height or usual_height) / 1e6
    steps = (request.num_inference_steps or USUAL_STEPS) + OTHER_STEPS
    return megapixels * frames * request.n * steps


def expected_seconds(tx: Tx, job_id: str) -> float | None:
    """The GPU-seconds of a job, or of one of its parts, if its model has been timed."""
    return tx.first(float, EXPECTED, job_id=job_id)


def helped_seconds(tx: Tx, model: str, shape: str, work: float, *, parts: int, gpus: int | None) -> float | None:
    """How long a job's own GPUs would work on it, with the help of workers that are idle now.

    None if there are none to help, or if no such job has been timed with as few.
    """
    idle = workers.most_idle_on_one_host(tx, model)
    for_each_part = min(idle, gpus or idle) // parts
    shapes = [HELPED_SHAPE.format(shape=shape, gpus=count) for count in range(2, for_each_part + 1)]
    if not shapes:
        return None
    best_rate = select(func.min(timings.c.rate)).where(timings.c.model == model, timings.c.shape.in_(shapes))
    rate = tx.first(float, best_rate)
    return rate * work if rate else None


def observe_job(tx: Tx, model: str, shape: str, work: float, metrics: Metrics, parts: int) -> None:
    """Learn from a finished job what it takes on one GPU; and, if it had helpers, how long it lasts with as many."""
    own_seconds = metrics.gpu_seconds - metrics.helper_seconds
    observe(tx, model, shape, work, own_seconds + metrics.saved_seconds)
    if metrics.helper_seconds and parts == 1:
        _add_sample(tx, model, [HELPED_SHAPE.format(shape=shape, gpus=metrics.max_gpus)], work, own_seconds)


def observe(tx: Tx, model: str, shape: str, work: float, gpu_seconds: float) -> None:
    """Add a rate on one GPU. The median of the last few counts, since a slow job is usually one that compiled."""
    _add_sample(tx, model, [shape, ""], work, gpu_seconds)


def _add_sample(tx: Tx, model: str, shapes: list[str], work: float, seconds: float) -> None:
    """Add a rate to some shapes, unless another worker is adding one: finishing jobs must never queue up here."""
    if work and seconds > 0 and tx.try_lock(f"time {model}"):
        tx.run(OBSERVE, model=model, shapes=shapes, rate=seconds / work)


def forget_unused(tx: Tx) -> None:
    """Delete removed models' rates, and those of shapes that nobody has rendered lately."""
    old_shape = (timings.c.shape != "") & (timings.c.observed_at < func.now() - KEPT)
    removed_model = timings.c.model.in_(select(models.c.name).where(models.c.removed))
    tx.run(delete(timings).where(old_shape | removed_model))
