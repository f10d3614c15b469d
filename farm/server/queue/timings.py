"""How long jobs take. A job's work is known from its request, and each model's rate from the jobs that it has done."""

from farm.server.db import Row, Tx
from farm.spec.card import Card
from farm.spec.request import JobRequest

SAMPLES = 9
OTHER_STEPS = 2
"""Encoding the prompt and decoding the frames cost about this many steps."""
USUAL_SIDE, USUAL_STEPS, USUAL_FPS = 1024, 30, 16
"""For a request whose model has no card yet."""

MODEL_RATE = "(SELECT rate FROM timings t WHERE (t.model, t.shape) = ({model}, ''))"
JOB_SECONDS = f"""(nullif(j.work, 0) * coalesce(
    (SELECT rate FROM timings t WHERE (t.model, t.shape) = (j.model, j.shape)),
    {MODEL_RATE.format(model="j.model")}))"""


def work_of(request: JobRequest, card: Card | None) -> float:
    """In megapixels, times frames, times steps."""
    fps = card.motion.fps if card and card.motion else USUAL_FPS
    frames = request.num_frames or (request.duration or 0) * fps or 1
    megapixels = (request.width or USUAL_SIDE) * (request.height or USUAL_SIDE) / 1e6
    return megapixels * frames * request.n * ((request.num_inference_steps or USUAL_STEPS) + OTHER_STEPS)


def observe(tx: Tx, job: Row, gpu_seconds: float) -> None:
    """The median of the last few is kept, since a slow job is usually one that compiled.

    A sample is dropped if another worker is adding one, so that finishing jobs never queue up here.
    """
    if job["work"] and gpu_seconds and tx.try_lock(f"time {job['model']}"):
        tx.run(
            f"""INSERT INTO timings AS t (model, shape, latest, rate)
                SELECT %(model)s, shape, ARRAY[%(rate)s::float], %(rate)s FROM unnest(ARRAY[%(shape)s, '']) shape
                ON CONFLICT (model, shape) DO UPDATE SET (latest, rate) = (
                    SELECT array_agg(x), percentile_disc(0.5) WITHIN GROUP (ORDER BY x)
                    FROM unnest((excluded.latest || t.latest)[:{SAMPLES}]) x)""",
            model=job["model"],
            shape=job["shape"],
            rate=gpu_seconds / job["work"],
        )
