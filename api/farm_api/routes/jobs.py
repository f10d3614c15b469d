"""/v1/jobs"""

from flask import Response, redirect, request
from flask_openapi.utils import parse_header
from werkzeug import Response as Redirect

from farm.server.jobs import retry, submit, timeline
from farm.server.jobs.records import Selection
from farm.spec.job import Job, JobChange, JobPage
from farm.spec.request import JobRequest
from farm.spec.timeline import Timeline
from farm_api import accept, ending
from farm_api.auth import keyed
from farm_api.context import caller, farm, reply, root
from farm_api.job_reads import JobListing, job_of, output_of, reserve_wait
from farm_api.params import ById, JobFilter, Once, PreferWait, Submission, WhichOutput, wait_seconds
from farm_api.replies import json_listing, streamed

routes = keyed("jobs")


@routes.post("/jobs", responses={202: Job})
def submit_job(body: JobRequest, header: Submission) -> Response:
    """Submit a job"""
    reserve_wait(header.seconds)
    job_id = accept.submit([body], header.idempotency_key).id
    response = reply(job_of(job_id, header.seconds), 202)
    response.headers["Location"] = f"{root()}/v1/jobs/{job_id}"
    return response


@routes.get("/jobs", responses={200: JobPage})
def list_jobs(query: JobFilter) -> Response:
    """List jobs, newest first"""
    selection = Selection(caller().account_id, status=query.status, model=query.model, batch_id=query.batch)
    jobs = JobListing(selection, query.limit, query.after, query.q)
    return streamed(json_listing("data", jobs, lambda: {"has_more": jobs.has_more, "last_id": jobs.last_id}))


@routes.get("/jobs/<id>", responses={200: Job})
def get_job(path: ById) -> Response:
    """Read a job"""
    return reply(job_of(path.id, wait_seconds(request.headers.get("Prefer", ""))))


# As a parameter of that function, the header would have flask-openapi copy all of a request's for each status read.
routes.paths["/v1/jobs/{id}"].get.parameters += parse_header(PreferWait)[0]


@routes.get("/jobs/<id>/timeline", responses={200: Timeline})
def get_timeline(path: ById) -> Response:
    """Where a job's time went, from its submission to its end or to now"""
    with farm().db.read() as tx:
        return reply(timeline.of(tx, caller().account_id, path.id))


@routes.patch("/jobs/<id>", responses={200: Job})
def change_job(path: ById, body: JobChange) -> Response:
    """Change a queued job's priority"""
    with farm().db.begin() as tx:
        submit.reprioritise(tx, caller(), path.id, body.priority)
    farm().bus.look_for_work()
    return reply(job_of(path.id))


@routes.get("/jobs/<id>/content", responses={302: None})
def get_content(path: ById, query: WhichOutput) -> Redirect:
    """Redirect to a freshly signed output"""
    return redirect(output_of(job_of(path.id), query.index).url)


@routes.post("/jobs/<id>/cancel", responses={200: Job})
def cancel_job(path: ById) -> Response:
    """Cancel a job, unless it has ended"""
    ending.cancel(path.id)
    return reply(job_of(path.id))


@routes.post("/jobs/<id>/retry", responses={202: Job})
def retry_job(path: ById, header: Once) -> Response:
    """Make a new job from a failed or canceled one, keeping its finished segments"""
    idempotency = accept.once(header.idempotency_key)
    new = accept.commit(idempotency, lambda tx: retry.job(tx, accept.intake(), caller(), path.id))
    return reply(job_of(new.id), 202)


@routes.delete("/jobs/<id>", responses={204: None})
def delete_job(path: ById) -> Response:
    """Delete a job and its outputs, cancelling it first if need be"""
    ending.delete(path.id)
    return Response(status=204)
