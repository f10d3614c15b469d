"""How long jobs take. A job's work is known from its request, and each model's rate from the jobs that it has done."""

from datetime import timedelta

from sqlalchemy import delete, func, select

from farm.server.db import Tx
from farm.server.db.schema import models, timings
from farm.spec.card import Card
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
SELECT %(model)s, shape, ARRAY[%(rate)s::float], %(rate)s FROM unnest(ARRAY[%(shape)s, '']) shape
ON CONFLICT (model, shape) DO UPDATE SET (latest, rate, observed_at) = (
    SELECT array_agg(sample), percentile_disc(0.5) WITHIN GROUP (ORDER BY sample), now()
    FROM unnest((excluded.latest || t.latest)[:{SAMPLES}]) sample)"""


def work_of(request: JobRequest, card: Card | None) -> float:
    """In megapixels, times frames, times steps."""
    fps = card.motion.fps if card and card.motion else USUAL_FPS
    frames = request.num_frames or (request.duration or 0) * fps or 1
    usual_width, usual_height = (card and usual_size(card)) or (USUAL_SIDE, USUAL_SIDE)
    megapixels = (request.width or usual_width) * (request.height or usual_height) / 1e6
    steps = (request.num_inference_steps or USUAL_STEPS) + OTHER_STEPS
    return megapixels * frames * request.n * steps


def expected_seconds(tx: Tx, job_id: str) -> float | None:
    """The GPU-seconds of a job, or of one of its parts, if its model has been timed."""
    return tx.first(float, EXPECTED, job_id=job_id)


def observe(tx: Tx, model: str, shape: str, work: float, gpu_seconds: float) -> None:
    """Add a finished job's rate. The median of the last few counts, since a slow job is usually one that compiled.

    A sample is dropped if another worker is adding one, so that finishing jobs never queue up here.
    """
    if work and gpu_seconds and tx.try_lock(f"time {model}"):
        tx.run(OBSERVE, model=model, shape=shape, rate=gpu_seconds / work)


def forget_unused(tx: Tx) -> None:
    """Delete removed models' rates, and those of shapes that nobody has rendered lately."""
    old_shape = (timings.c.shape != "") & (timings.c.observed_at < func.now() - KEPT)
    removed_model = timings.c.model.in_(select(models.c.name).where(models.c.removed))
    tx.run(delete(timings).where(old_shape | removed_model))
