"""The textbook design: Flask, an ORM, one Celery task for each job, and the model loaded on demand. It has no auth.

It is given `acks_late`, no prefetch, indexes for its queries and, on request, the compiler.
"""

import gc
import os
import tempfile
import uuid
from datetime import UTC, datetime

import boto3
from celery import Celery, signals
from flask import Flask, request
from sqlalchemy import JSON, DateTime, create_engine, func, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

env = os.environ
engine = create_engine(env["FARM_DATABASE_URL"].replace("postgresql:", "postgresql+psycopg:"), pool_size=10)
celery = Celery("baseline", broker=env["FARM_REDIS_URL"])
celery.conf.update(task_acks_late=True, task_reject_on_worker_lost=True, worker_prefetch_multiplier=1)
app = Flask(__name__)
s3 = boto3.client(
    "s3",
    endpoint_url=env["FARM_S3_ENDPOINT"],
    region_name=env["FARM_S3_REGION"],
    aws_access_key_id=env["FARM_S3_ACCESS_KEY"],
    aws_secret_access_key=env["FARM_S3_SECRET_KEY"],
)
loaded = {}


class Base(DeclarativeBase):
    type_annotation_map = {dict: JSON, datetime: DateTime(timezone=True)}


class Job(Base):
    __tablename__ = "baseline_jobs"
    id: Mapped[str] = mapped_column(primary_key=True)
    model: Mapped[str]
    call: Mapped[dict]
    status: Mapped[str] = mapped_column(default="queued", index=True)
    created_at: Mapped[datetime] = mapped_column(default=lambda: datetime.now(UTC), index=True)
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]

    def as_json(self):
        target = {"Bucket": env["FARM_S3_BUCKET"], "Key": f"baseline/{self.id}"}
        url = s3.generate_presigned_url("get_object", target) if self.status == "succeeded" else None
        return {column.name: getattr(self, column.name) for column in self.__table__.columns} | {"url": url}


@app.post("/jobs")
def submit():
    """Takes a list of jobs, each a model's folder and the pipeline's arguments."""
    with Session(engine, expire_on_commit=False) as session:
        jobs = [Job(id=uuid.uuid4().hex, model=call.pop("model"), call=call) for call in request.json]
        session.add_all(jobs)
        session.commit()
    for job in jobs:
        render.delay(job.id)
    return [job.as_json() for job in jobs], 202


@app.get("/jobs/<job_id>")
def status(job_id):
    with Session(engine) as session:
        return session.get_one(Job, job_id).as_json()


@app.get("/jobs")
def latest():
    with Session(engine) as session:
        return [job.as_json() for job in session.scalars(select(Job).order_by(Job.created_at.desc()).limit(20))]


@app.get("/queue")
def queue():
    counts = select(Job.model, func.count()).where(Job.status.in_(["queued", "running"])).group_by(Job.model)
    with Session(engine) as session:
        return dict(session.execute(counts).all())


def pipeline_for(folder):
    import torch
    from diffusers import DiffusionPipeline

    if folder not in loaded:
        loaded.clear()
        gc.collect()
        torch.cuda.empty_cache()
        if torch.cuda.is_available():
            dtype = torch.float16 if "/sd" in folder else torch.bfloat16
            pipeline = DiffusionPipeline.from_pretrained(folder, dtype=dtype).to("cuda")
        else:
            pipeline = DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
        pipeline.set_progress_bar_config(disable=True)
        if env.get("BASELINE_COMPILE"):
            denoiser = pipeline.components.get("transformer") or pipeline.unet
            denoiser.compile_repeated_blocks()
        loaded[folder] = pipeline
    return loaded[folder]


@signals.worker_init.connect
def warm(**details):
    if "SLEEPER_SECONDS" in env:
        from bench.fleet import sleeper

        sleeper.install()
    if folder := env.get("BASELINE_PRELOAD"):
        pipeline_for(folder)


@celery.task
def render(job_id):
    from diffusers.utils.export_utils import encode_video

    with Session(engine, expire_on_commit=False) as session:
        job = session.get_one(Job, job_id)
        job.status = "running"
        job.started_at = datetime.now(UTC)
        session.commit()
        result = pipeline_for(job.model)(**job.call)
        with tempfile.NamedTemporaryFile(suffix=".mp4" if "frames" in result else ".png") as file:
            if "frames" in result:
                encode_video(result.frames[0], fps=16, output_path=file.name)
            else:
                result.images[0].save(file.name)
            s3.upload_file(file.name, env["FARM_S3_BUCKET"], f"baseline/{job.id}")
        job.status = "succeeded"
        job.finished_at = datetime.now(UTC)
        session.commit()
