"""Submits the dialect's jobs, waits for them, and words a job's end as a reply."""

import re

from flask import abort, request

from farm.server.jobs import client_tries, idempotency
from farm.spec.errors import Conflict, FarmError, InvalidRequest, RenderFailed
from farm.spec.job import Job
from farm.spec.request import JobRequest
from farm_api import accept
from farm_api.context import caller, farm, reply
from farm_api.job_reads import job_of, reserve_wait
from farm_api.params import Once, Submission

WAIT_SECONDS = 570
"""Under the `openai` package's 600 s, after which it would send the request again."""
RETRY_COUNT_HEADER = "X-Stainless-Retry-Count"


class StillRendering(FarmError):
    code = "still_rendering"
    status = 504


def submit(job_request: JobRequest, header: Once, wait_seconds: float = 0) -> Job:
    """The job, once it has ended or the wait is over."""
    key = header.idempotency_key or _key_of_call(job_request)
    reserve_wait(wait_seconds)
    job_id = accept.submit([job_request], key).id
    return job_of(job_id, wait_seconds)


def _key_of_call(job_request: JobRequest) -> str | None:
    """An idempotency key for one call of the `openai` package, which sends none but numbers its tries."""
    retry_count = request.headers.get(RETRY_COUNT_HEADER, "")
    if not re.fullmatch(r"[0-9]{1,9}", retry_count):
        return None
    digest = idempotency.digest_of(request.path, [job_request])
    with farm().db.begin() as tx:
        return client_tries.key_for(tx, caller().account_id, digest, int(retry_count))


def rendered(job_request: JobRequest, header: Submission) -> Job:
    """A job that has succeeded. A caller who set the wait gets 202 and the unfinished job when it is over."""
    job = submit(job_request, header, header.seconds if header.waits else WAIT_SECONDS)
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
