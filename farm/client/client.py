"""Submit jobs, follow them, and fetch what they made."""

import math
import os
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self

from farm.client.accounts import AccountCalls
from farm.client.fleet import FleetCalls
from farm.client.inputs import InputCalls
from farm.client.retries import FAILURES, OUTAGE_SECONDS, Retries
from farm.client.session import Location, idempotency_header, route, submission_headers
from farm.client.weights import WeightCalls
from farm.spec.admin import Estimate
from farm.spec.batch_list import BatchPage, ListedBatch
from farm.spec.errors import NotFound, OverLimit, RenderFailed, Unavailable
from farm.spec.job import FILE_TYPES, Batch, BatchSummary, Delivery, Job, JobPage, Status
from farm.spec.timeline import Timeline

PAGE = 200


class JobFailed(RenderFailed):
    """A job that has no output, because it failed, was canceled or hasn't ended."""

    def __init__(self, job: Job) -> None:
        if job.error:
            super().__init__(f"{job.id} failed: {job.error.message}", code=job.error.code)
        else:
            super().__init__(f"{job.id} is {job.status}.", code=job.status)
        self.job = job

    def __reduce__(self) -> tuple[type[Self], tuple[Job]]:
        return type(self), (self.job,)


def succeeded(job: Job) -> Job:
    """Return the job, or raise JobFailed."""
    if job.status != "succeeded":
        raise JobFailed(job)
    return job


def destination(path: Location) -> Path:
    """Where to save. A name that ends in a slash is a folder, which this makes."""
    if os.fspath(path).endswith(("/", os.sep)):
        Path(path).mkdir(parents=True, exist_ok=True)
    return Path(path)


def _id(thing: Job | BatchSummary | str) -> str:
    return thing if isinstance(thing, str) else thing.id


class AsyncClient(InputCalls, WeightCalls, FleetCalls, AccountCalls):
    """`url` and `api_key` default to FARM_URL and FARM_API_KEY. A request is retried for `retry_seconds`.

    With an admin's key, `account` names another account, whose jobs, batches and files the client then works on.
    """

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()

    async def submit(
        self,
        /,
        prompt: str | None = None,
        *,
        idempotency_key: str | None = None,
        request_id: str | None = None,
        **fields: Any,
    ) -> Job:
        """Submit a job. `fields` are those of a request.

        As an input, a `Path` or bytes are uploaded, and a `Job` means its output.
        """
        key = idempotency_key or uuid.uuid4().hex
        headers = submission_headers(key, request_id)
        [body] = await self._bodies([{"prompt": prompt, **fields}], key)
        return Job(**await self.request("POST", "/v1/jobs", json=body, headers=headers))

    async def submit_batch(
        self,
        requests: Iterable[Mapping[str, Any]],
        *,
        idempotency_key: str | None = None,
        request_id: str | None = None,
        webhook: Mapping[str, Any] | None = None,
    ) -> Batch:
        """Submit many jobs. All are accepted, or none."""
        key = idempotency_key or uuid.uuid4().hex
        headers = submission_headers(key, request_id)
        body: dict[str, Any] = {"jobs": await self._bodies(requests, key)}
        if webhook:
            body["webhook"] = webhook
        return Batch(**await self.request("POST", "/v1/batches", json=body, headers=headers))

    async def estimate(self, /, prompt: str | None = None, **fields: Any) -> Estimate:
        """Ask what a job would cost and when it would be done. Nothing is submitted or uploaded."""
        [body] = await self._bodies([{"prompt": prompt, **fields}], key=None)
        return Estimate(**await self._post("/v1/estimates", body))

    async def generate(self, /, prompt: str | None = None, **fields: Any) -> Job:
        """Submit and wait. Raises JobFailed unless the job succeeds."""
        return succeeded(await self.wait(await self.submit(prompt, **fields)))

    async def generate_batch(
        self, requests: Iterable[Mapping[str, Any]], *, idempotency_key: str | None = None
    ) -> list[Job]:
        """Submit all and wait for all. Look at each job's status."""
        batch = await self.submit_batch(requests, idempotency_key=idempotency_key)
        return [await self.wait(job) for job in batch.jobs]

    async def get(self, job: Job | str) -> Job:
        return Job(**await self.request("GET", route("/v1/jobs/{}", _id(job))))

    async def timeline(self, job: Job | str) -> Timeline:
        """Read where a job's time went, from its submission to its end or to now."""
        return Timeline(**await self.request("GET", route("/v1/jobs/{}/timeline", _id(job))))

    async def jobs(
        self,
        *,
        status: Status | None = None,
        model: str | None = None,
        batch: Batch | str | None = None,
        q: str | None = None,
        after: Job | str | None = None,
        limit: int | None = None,
    ) -> AsyncGenerator[Job]:
        """List jobs, newest first, a page at a time. `q` has words that their names or prompts must all have."""
        given = {
            "status": status,
            "model": model,
            "batch": _id(batch) if batch else None,
            "q": q,
            "after": _id(after) if after else None,
        }
        query = {name: value for name, value in given.items() if value}
        left = math.inf if limit is None else limit
        # A page is found by the last job of the one before. That job is held back until then, since the
        # caller might delete it.
        held_back: Job | None = None
        while left > 0:
            params = {**query, "limit": min(left, PAGE)}
            page = JobPage(**await self.request("GET", "/v1/jobs", params=params))
            ready = [held_back, *page.data] if held_back else list(page.data)
            left = left - len(page.data) if page.has_more else 0
            if left > 0:
                held_back = ready.pop()
                query["after"] = held_back.id
            for job in ready:
                yield job

    async def wait(self, job: Job | str, timeout: float = math.inf) -> Job:
        """Return the job once it has ended, however it ended. Raises TimeoutError if it hasn't in time."""
        path = route("/v1/jobs/{}", _id(job))
        now = await self._wait_until(path, Job, lambda now: now.done, timeout=timeout, outage_seconds=OUTAGE_SECONDS)
        if not now.done:
            raise TimeoutError(f"{now.id} is still {now.status} after {timeout:g} s.")
        return now

    async def stream(self, job: Job | str) -> AsyncGenerator[Job]:
        """Yield the job after each change, until it has ended. It reconnects by itself."""
        retries = Retries(OUTAGE_SECONDS)
        while True:
            try:
                async with aclosing(self._changes(_id(job))) as changes:
                    async for now in changes:
                        retries.reset()
                        yield now
                        if now.done:
                            return
            except FAILURES as failure:
                await self._transport.sleep(retries.delay_after(failure))

    async def _changes(self, job_id: str) -> AsyncGenerator[Job]:
        """Yield from one event stream. While the account has too many open, poll, and keep asking for one."""
        path = route("/v1/jobs/{}", job_id)
        last_state = None
        while True:
            try:
                async with self._open_api("GET", f"{path}/events") as response:
                    async for event in self._transport.events(response):
                        yield Job.model_validate_json(event.data)
                raise Unavailable("The farm closed the event stream.")
            except OverLimit:
                now = Job(**await self._send("GET", path))
            if _state(now) != last_state:
                last_state = _state(now)
                yield now
            await self._pause_between_polls()

    async def download(self, job: Job | str, path: Location, index: int = 0) -> Path:
        """Save one output. The file appears only when it is whole and its checksum is right.

        In a folder, it takes the job's id as its name.
        """
        job = succeeded(await self.get(job))
        if not -len(job.outputs) <= index < len(job.outputs):
            raise NotFound(f"The job has {len(job.outputs)} outputs, counted from 0.", "index")
        target = destination(path)
        if target.is_dir():
            target = _targets(job, target)[index]
        output = job.outputs[index]
        return await self._download(output.url, target, output.sha256)

    async def download_all(self, job: Job | str, path: Location = ".") -> list[Path]:
        """Save every output. Several are numbered from 0: out-0.png, out-1.png."""
        job = succeeded(await self.get(job))
        targets = zip(job.outputs, _targets(job, destination(path)), strict=True)
        return [await self._download(output.url, target, output.sha256) for output, target in targets]

    async def cancel(self, job: Job | str) -> Job:
        return Job(**await self._post(route("/v1/jobs/{}/cancel", _id(job))))

    async def retry(self, job: Job | str, *, idempotency_key: str | None = None, request_id: str | None = None) -> Job:
        """Make a new job from a failed or canceled one."""
        path = route("/v1/jobs/{}/retry", _id(job))
        return Job(**await self.request("POST", path, headers=submission_headers(idempotency_key, request_id)))

    async def set_priority(self, job: Job | str, priority: int) -> Job:
        """Change a queued job's priority."""
        path = route("/v1/jobs/{}", _id(job))
        return Job(**await self.request("PATCH", path, json={"priority": priority}))

    async def delete(self, job: Job | str) -> None:
        await self.request("DELETE", route("/v1/jobs/{}", _id(job)))

    async def deliveries(self, job: Job | BatchSummary | str) -> list[Delivery]:
        """List a job's webhook deliveries or, given a batch, those of the batch itself."""
        subject = _id(job)
        template = "/v1/batches/{}/deliveries" if subject.startswith("batch_") else "/v1/jobs/{}/deliveries"
        return await self._list(Delivery, route(template, subject))

    async def batches(self, *, limit: int | None = None) -> AsyncGenerator[ListedBatch]:
        """List batches with their progress, newest first, a page at a time."""
        left = math.inf if limit is None else limit
        query: dict[str, str | None] = {}
        while left > 0:
            page = BatchPage(**await self.request("GET", "/v1/batches", params={**query, "limit": min(left, PAGE)}))
            for batch in page.data:
                yield batch
            left = left - len(page.data) if page.has_more else 0
            query["after"] = page.last_id

    async def download_batch(self, batch: BatchSummary | str, path: Location = ".") -> Path:
        """Save a zip of the outputs that a batch has so far. In a folder, it takes the batch's id as its name."""
        target = destination(path)
        if target.is_dir():
            target /= f"{Path(_id(batch)).name}.zip"
        return await self._download_from_api(route("/v1/batches/{}/content", _id(batch)), target)

    async def get_batch(self, batch: Batch | str) -> Batch:
        return Batch(**await self.request("GET", route("/v1/batches/{}", _id(batch))))

    async def batch_summary(self, batch: Batch | str) -> BatchSummary:
        """Read a batch's progress without its jobs, which is cheap to poll."""
        return BatchSummary(**await self.request("GET", route("/v1/batches/{}/summary", _id(batch))))

    async def retry_batch(self, batch: Batch | str) -> Batch:
        """Make a new batch of the jobs that failed or were canceled."""
        path = route("/v1/batches/{}/retry", _id(batch))
        return Batch(**await self.request("POST", path, headers=idempotency_header()))

    async def cancel_batch(self, batch: Batch | str) -> Batch:
        return Batch(**await self._post(route("/v1/batches/{}/cancel", _id(batch))))


def _state(job: Job) -> tuple[object, ...]:
    """What the event stream reports a change of. Links are left out, since each reading signs them anew."""
    return job.status, job.progress, job.queue_position, job.waiting, job.segments


def _targets(job: Job, path: Path) -> list[Path]:
    """A path for each output."""
    if path.is_dir():
        suffix, _ = FILE_TYPES[job.request["format"]]
        path /= Path(job.id).name + suffix
    if len(job.outputs) <= 1:
        return [path]
    return [path.with_stem(f"{path.stem}-{index}") for index in range(len(job.outputs))]
