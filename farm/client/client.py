"""Submit jobs, follow them, and fetch what they made."""

import math
import os
import time
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from farm.client.accounts import AccountCalls
from farm.client.fleet import FleetCalls
from farm.client.inputs import InputCalls
from farm.client.session import POLL_SECONDS, TROUBLE, Location, Patience, once, route
from farm.client.weights import WeightCalls
from farm.spec.errors import NotFound, RenderFailed, Unavailable
from farm.spec.job import FILE_TYPES, Batch, BatchSummary, Delivery, Job, JobPage, Status

OUTAGE_SECONDS = 600
"""How long `wait` and `stream` sit out a farm that is away. The job is safe meanwhile."""
PAGE = 200


class JobFailed(RenderFailed):
    """A job that has no output, because it failed, was canceled or hasn't ended."""

    def __init__(self, job: Job) -> None:
        why = f"failed: {job.error.message}" if job.error else f"is {job.status}."
        super().__init__(f"{job.id} {why}", code=job.error.code if job.error else job.status)
        self.job = job

    def __reduce__(self) -> tuple[type[Self], tuple[Job]]:
        return type(self), (self.job,)


def succeeded(job: Job) -> Job:
    if job.status != "succeeded":
        raise JobFailed(job)
    return job


def destination(path: Location) -> Path:
    """A name that ends in a slash is a folder, and is made."""
    if os.fspath(path).endswith(("/", os.sep)):
        Path(path).mkdir(parents=True, exist_ok=True)
    return Path(path)


def _id(thing: Job | BatchSummary | str) -> str:
    return thing if isinstance(thing, str) else thing.id


class AsyncClient(InputCalls, WeightCalls, FleetCalls, AccountCalls):
    """`url` and `api_key` default to FARM_URL and FARM_API_KEY. A request is retried for `retry_seconds`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *details: object) -> None:
        await self.close()

    async def submit(self, /, prompt: str | None = None, *, idempotency_key: str | None = None, **fields: Any) -> Job:
        """`fields` are those of a request. As an input, a `Path` or bytes are uploaded and a `Job` means its output."""
        key = idempotency_key or uuid.uuid4().hex
        [body] = await self._bodies([{"prompt": prompt, **fields}], key)
        return Job(**await self.request("POST", "/v1/jobs", json=body, headers=once(key)))

    async def submit_batch(
        self,
        requests: Iterable[Mapping[str, Any]],
        *,
        idempotency_key: str | None = None,
        webhook: Mapping[str, Any] | None = None,
    ) -> Batch:
        """All are accepted, or none."""
        key = idempotency_key or uuid.uuid4().hex
        body = {"jobs": await self._bodies(requests, key), **({"webhook": webhook} if webhook else {})}
        return Batch(**await self.request("POST", "/v1/batches", json=body, headers=once(key)))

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

    async def jobs(
        self,
        *,
        status: Status | None = None,
        model: str | None = None,
        batch: Batch | str | None = None,
        after: Job | str | None = None,
        limit: int | None = None,
    ) -> AsyncGenerator[Job]:
        """Newest first, fetched a page at a time."""
        query = {"status": status, "model": model, "batch": batch and _id(batch), "after": after and _id(after)}
        left = math.inf if limit is None else limit
        last: list[Job] = []
        while left > 0:
            params = {name: value for name, value in query.items() if value} | {"limit": min(left, PAGE)}
            page = JobPage(**await self.request("GET", "/v1/jobs", params=params))
            query["after"], left = page.last_id, left - len(page.data) if page.has_more else 0
            # The next page is found by this one's last job, so the caller must not get to delete that first.
            ready = last + page.data
            last = [ready.pop()] if left > 0 else []
            for job in ready:
                yield job

    async def wait(self, job: Job | str, timeout: float = math.inf) -> Job:
        """The job once it has ended, however it ended. Raises TimeoutError if it hasn't in time."""
        deadline, path = time.monotonic() + timeout, route("/v1/jobs/{}", _id(job))
        while True:
            left = max(0.0, deadline - time.monotonic())
            prefer = {"Prefer": f"wait={math.ceil(min(left, POLL_SECONDS))}"}
            now = Job(**await self._send(Patience(min(left, OUTAGE_SECONDS)), "GET", path, headers=prefer))
            if now.done:
                return now
            if time.monotonic() >= deadline:
                raise TimeoutError(f"{now.id} is still {now.status} after {timeout:g} s.")

    async def stream(self, job: Job | str) -> AsyncGenerator[Job]:
        """The job after each change, until it has ended. It reconnects by itself."""
        patience = Patience(OUTAGE_SECONDS)
        while True:
            try:
                async with self._open("GET", route("/v1/jobs/{}/events", _id(job))) as response:
                    async for event in self._wire.events(response):
                        patience.reset()
                        yield (now := Job.model_validate_json(event.data))
                        if now.done:
                            return
                raise Unavailable("The farm closed the event stream.")
            except TROUBLE as error:
                await self._wire.sleep(patience.pause(error))

    async def download(self, job: Job | str, path: Location, index: int = 0) -> Path:
        """The file appears only when it is whole and its checksum is right. In a folder, it takes the job's id."""
        job = succeeded(await self.get(job))
        if not -len(job.outputs) <= index < len(job.outputs):
            raise NotFound(f"The job has {len(job.outputs)} outputs, counted from 0.", "index")
        target = _targets(job, path)[index] if (path := destination(path)).is_dir() else path
        return await self._fetch(job.outputs[index].url, target, job.outputs[index].sha256)

    async def download_all(self, job: Job | str, path: Location = ".") -> list[Path]:
        """Several outputs are numbered from 0: out-0.png, out-1.png."""
        job = succeeded(await self.get(job))
        targets = zip(job.outputs, _targets(job, destination(path)), strict=True)
        return [await self._fetch(output.url, target, output.sha256) for output, target in targets]

    async def cancel(self, job: Job | str) -> Job:
        return Job(**await self._post(route("/v1/jobs/{}/cancel", _id(job))))

    async def retry(self, job: Job | str, *, idempotency_key: str | None = None) -> Job:
        """A new job from a failed or canceled one."""
        return Job(**await self.request("POST", route("/v1/jobs/{}/retry", _id(job)), headers=once(idempotency_key)))

    async def set_priority(self, job: Job | str, priority: int) -> Job:
        """Of a queued job."""
        return Job(**await self.request("PATCH", route("/v1/jobs/{}", _id(job)), json={"priority": priority}))

    async def delete(self, job: Job | str) -> None:
        await self.request("DELETE", route("/v1/jobs/{}", _id(job)))

    async def deliveries(self, job: Job | str) -> list[Delivery]:
        return await self._list(Delivery, route("/v1/jobs/{}/deliveries", _id(job)))

    async def get_batch(self, batch: Batch | str) -> Batch:
        return Batch(**await self.request("GET", route("/v1/batches/{}", _id(batch))))

    async def batch_summary(self, batch: Batch | str) -> BatchSummary:
        """Its progress without its jobs, which is cheap to poll."""
        return BatchSummary(**await self.request("GET", route("/v1/batches/{}/summary", _id(batch))))

    async def retry_batch(self, batch: Batch | str) -> Batch:
        """A new batch, of the jobs that failed or were canceled."""
        return Batch(**await self.request("POST", route("/v1/batches/{}/retry", _id(batch)), headers=once()))

    async def cancel_batch(self, batch: Batch | str) -> Batch:
        return Batch(**await self._post(route("/v1/batches/{}/cancel", _id(batch))))


def _targets(job: Job, path: Path) -> list[Path]:
    if path.is_dir():
        path /= Path(job.id).name + FILE_TYPES[job.request["format"]][0]
    count = len(job.outputs)
    return [path.with_stem(f"{path.stem}-{index}") for index in range(count)] if count > 1 else [path]
