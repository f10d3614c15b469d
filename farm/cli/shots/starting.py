"""Gives each shot a job, taking up those of earlier runs.

A shot's job is found by the output folder's log or, with no log, by idempotency keys that every run derives
alike. The list's key gives its batch. A job's id gives the keys of its retry and of its replacement.
"""

import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from farm.cli.shots.collecting import read_jobs
from farm.cli.shots.folder import OutputFolder
from farm.cli.shots.shot import Shot, digest, members_named
from farm.cli.shots.sources import local_sources, with_members_replaced
from farm.client import Client
from farm.spec.errors import InvalidRequest, NotFound
from farm.spec.job import Job
from farm.spec.request import with_sources_in

MOST_RETRIES = 50


def start(client: Client, shots: Sequence[Shot], folder: OutputFolder | None, *, fresh: bool) -> list[Job]:
    """Return a job for each shot. If the farm refuses any of the new ones, none of them is started."""
    jobs = _logged_jobs(client, shots, folder) if folder and not fresh else {}
    if new := [shot for shot in shots if shot.key not in jobs]:
        earlier = _earlier_sources(client, shots, new, jobs)
        new = [replace(shot, request=with_members_replaced(shot.request, earlier)) for shot in new]
        key = uuid.uuid4().hex if fresh else _list_key(new, earlier)
        for shot, job in zip(new, _batch_jobs(client, new, key), strict=True):
            jobs[shot.key] = job
    try:
        for shot in shots:
            jobs[shot.key] = _retried_if_need_be(client, jobs[shot.key])
    finally:
        if folder:
            folder.log_jobs((shot, jobs[shot.key]) for shot in shots)
    return [jobs[shot.key] for shot in shots]


def _logged_jobs(client: Client, shots: Sequence[Shot], folder: OutputFolder) -> dict[str, Job]:
    """The jobs in the folder's log that the farm still has, by their shots' keys."""
    logged = {shot.key: entry for shot in shots if (entry := folder.job_of(shot))}
    found = read_jobs(client, logged.values())
    return {key: found[entry.id] for key, entry in logged.items() if entry.id in found}


def _earlier_sources(
    client: Client, shots: Sequence[Shot], new: Sequence[Shot], jobs: Mapping[str, Job]
) -> dict[str, str]:
    """By name, the ids of earlier runs' jobs whose outputs the new shots take as `@NAME`."""
    by_name = {shot.request["name"]: jobs[shot.key] for shot in shots if shot.key in jobs and "name" in shot.request}
    named = {name for shot in new for name in members_named(shot, by_name)}
    return {name: _retried_if_need_be(client, job).id for name, job in by_name.items() if name in named}


def _list_key(shots: Sequence[Shot], earlier_sources: Mapping[str, str]) -> str:
    """The list's idempotency key. A shot's key stands for its inputs, since it counts them by their content."""
    requests = [(shot.key, _without_paths(shot.request)) for shot in shots]
    return f"shots-{digest([*requests, *earlier_sources.values()])}"


def _without_paths(request: dict[str, Any]) -> dict[str, Any]:
    return with_sources_in(request, dict.fromkeys(local_sources(request))) | {"inputs": None}


def _batch_jobs(client: Client, shots: Sequence[Shot], key: str) -> list[Job]:
    """Submit the shots, or find the batch that this key has made and replace those of its jobs that were deleted."""
    with _naming_the_row(shots):
        batch = client.submit_batch([shot.request for shot in shots], idempotency_key=key)
    if len(batch.jobs) == len(shots):
        return batch.jobs
    if batch.submitted is None or len(batch.submitted) != len(shots):
        # An earlier release deleted them and kept no record, so the others can't be matched to their shots.
        return _batch_jobs(client, shots, f"shots-again-{batch.id}")

    survivors = {job.id: job for job in batch.jobs}
    upload = cache(partial(client.upload, idempotency_key=key))
    jobs = []
    by_name: dict[str, str] = {}
    for shot, job_id in zip(shots, batch.submitted, strict=True):
        job = survivors.get(job_id) or _earlier_retry(client, job_id)
        if job is None:
            file_ids = {name: upload(path) for name, path in local_sources(shot.request).items()}
            tied = replace(shot, request=with_members_replaced(shot.request, by_name))
            job = _replacement(client, tied, file_ids, job_id)
        if "name" in shot.request:
            by_name[shot.request["name"]] = job.id
        jobs.append(job)
    return jobs


def _earlier_retry(client: Client, deleted_id: str) -> Job | None:
    """The retry that an earlier run made of a job, before that job was deleted."""
    with suppress(NotFound):
        return _retry(client, deleted_id)
    return None


def _replacement(client: Client, shot: Shot, file_ids: dict[str, str], deleted_id: str) -> Job:
    """A job in place of a deleted one. Each has a key of its own, so later runs find it whatever else is deleted."""
    request = with_sources_in({"inputs": {}} | shot.request, file_ids)
    try:
        return client.submit(**request, idempotency_key=f"shots-again-{deleted_id}")
    except (InvalidRequest, NotFound) as error:
        raise InvalidRequest(f"{shot.place}: {error.message}", code=error.code) from None


@contextmanager
def _naming_the_row(shots: Sequence[Shot]) -> Iterator[None]:
    """Turn the API's `jobs.3.width: …` into `row 5: width: …`."""
    try:
        yield
    except (InvalidRequest, NotFound) as error:
        cause = error.message
        if blamed := re.match(r"jobs\.(?P<index>\d+)[.:] ?(?P<cause>.*)", cause, re.DOTALL):
            cause = f"{shots[int(blamed['index'])].place}: {blamed['cause']}"
        raise InvalidRequest(f"{cause}\nNothing was submitted.", code=error.code) from None


def _retried_if_need_be(client: Client, job: Job) -> Job:
    """Follow a job's retries to the latest, and make one more if that has failed or was canceled."""
    for _ in range(MOST_RETRIES):
        if job.status not in ("failed", "canceled"):
            break
        job = _retry(client, job.id)
    return job


def _retry(client: Client, job_id: str) -> Job:
    return client.retry(job_id, idempotency_key=f"shots-retry-{job_id}")
