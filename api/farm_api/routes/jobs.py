"""/v1/jobs"""

from flask import Response, redirect
from werkzeug import Response as Redirect

from farm.server.bus import WEBHOOK_QUEUE
from farm.server.jobs import records, removal, retry, submit, transitions
from farm.spec.job import Job, JobChange, JobPage
from farm.spec.request import JobRequest
from farm_api import accept
from farm_api.auth import keyed
from farm_api.context import caller, farm, job_of, output_of, presenter, reply, root
from farm_api.params import ById, JobFilter, Once, Patience, Submission, WhichOutput

routes = keyed("jobs")


def announce_cancel(was_running: bool = True) -> None:
    if was_running:
        farm().bus.recheck_leases()
    farm().bus.wake(WEBHOOK_QUEUE)


@routes.post("/jobs", responses={202: Job})
def submit_job(body: JobRequest, header: Submission) -> Response:
    """Submit a job"""
    job_id = accept.submit([body], header.idempotency_key)["id"]
    response = reply(job_of(job_id, header.seconds), 202)
    response.headers["Location"] = f"{root()}/v1/jobs/{job_id}"
    return response


@routes.get("/jobs", responses={200: JobPage})
def list_jobs(query: JobFilter) -> Response:
    """List jobs, newest first"""
    with farm().db.read() as tx:
        filters = {"status": query.status, "model": query.model, "batch_id": query.batch}
        found = records.page(tx, caller().account_id, query.limit + 1, query.after, **filters)
    jobs = list(map(presenter().job, found[: query.limit]))
    return reply(JobPage(data=jobs, has_more=len(found) > query.limit, last_id=jobs[-1].id if jobs else None))


@routes.get("/jobs/<id>", responses={200: Job})
def get_job(path: ById, header: Patience) -> Response:
    """Read a job"""
    return reply(job_of(path.id, header.seconds))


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
    with farm().db.begin() as tx:
        was_running = transitions.cancel(tx, caller().account_id, path.id)
    announce_cancel(was_running)
    return reply(job_of(path.id))


@routes.post("/jobs/<id>/retry", responses={202: Job})
def retry_job(path: ById, header: Once) -> Response:
    """Make a new job from a failed or canceled one, keeping its finished segments"""
    new = accept.commit(accept.once(header.idempotency_key), lambda tx: retry.job(tx, farm().intake, caller(), path.id))
    return reply(job_of(new["id"]), 202)


@routes.delete("/jobs/<id>", responses={204: None})
def delete_job(path: ById) -> Response:
    """Delete a job and its outputs, cancelling it first if need be"""
    with farm().db.begin() as tx:
        was_running = removal.delete(tx, caller().account_id, path.id)
    announce_cancel(was_running)
    return Response(status=204)
