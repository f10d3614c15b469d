"""The routes that answer with a finished render: how long they hold on, and how a job's end becomes a reply."""

from flask import abort

from farm.spec.errors import Conflict, FarmError, InvalidRequest, RenderFailed
from farm.spec.job import Job
from farm.spec.request import JobRequest
from farm_api import accept
from farm_api.context import job_of, reply
from farm_api.params import Submission

PATIENCE = 570
"""Under the `openai` package's 600 s, after which it would submit the job again."""


class StillRendering(FarmError):
    code, status = "still_rendering", 504


def rendered(request: JobRequest, header: Submission) -> Job:
    """A job that has succeeded. A caller who set the wait gets 202 and the unfinished job when it is over."""
    job_id = accept.submit([request], header.idempotency_key)["id"]
    job = job_of(job_id, header.seconds if header.waits else PATIENCE)
    if job.error:
        kind = InvalidRequest if job.error.code == InvalidRequest.code else RenderFailed
        raise kind(f"{job.error.message} ({job.id})", code=job.error.code)
    if job.status == "canceled":
        raise Conflict(f"{job.id} was canceled.", code="canceled")
    if not job.done and header.waits:
        abort(reply(job, 202))
    if not job.done:
        raise StillRendering(f"The job is still {job.status}, and goes on. Follow it at /v1/jobs/{job.id}.")
    return job
