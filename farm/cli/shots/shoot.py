"""Gives each shot a job, taking up those of an earlier run, and collects the results as they come."""

import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from farm.cli.shots.folder import OutputFolder
from farm.cli.shots.shot import Shot, digest, file_digest
from farm.client import Client
from farm.client.client import OUTAGE_SECONDS
from farm.client.session import Patience
from farm.spec.errors import InvalidRequest, NotFound, Unavailable
from farm.spec.job import Job

MOST_RETRIES = 50
READ_AS_BATCH_FROM = 4
"""Fewer jobs of one batch than this are read one by one."""


def start(client: Client, shots: Sequence[Shot], folder: OutputFolder | None, fresh: bool) -> list[Job]:
    """A job for each shot. If the farm refuses any of the new ones, nothing at all is started."""
    noted = {shot.key: found for shot in shots if folder and not fresh and (found := folder.job_of(shot))}
    known = _read(client, noted.values())
    jobs = {key: known[job_id] for key, (job_id, _) in noted.items() if job_id in known}
    if new := [shot for shot in shots if shot.key not in jobs]:
        made = _submit(client, new, uuid.uuid4().hex if fresh else _key_of(new))
        if len(made) != len(new):  # some were deleted since, so the rest can't be told apart
            made = _submit(client, new, uuid.uuid4().hex)
        jobs |= {shot.key: job for shot, job in zip(new, made, strict=True)}
    try:
        for key, job in jobs.items():
            jobs[key] = _revived(client, job)
    finally:
        if folder:
            folder.remember_jobs((shot, jobs[shot.key]) for shot in shots)
    return [jobs[shot.key] for shot in shots]


def _key_of(shots: Sequence[Shot]) -> str:
    """So that a run with no log, or one that died before writing it, finds its jobs. Inputs count by their content."""
    return f"shots-{digest([(shot.key, shot.request | {'inputs': None}) for shot in shots])}"


def _submit(client: Client, shots: Sequence[Shot], key: str) -> list[Job]:
    try:
        return client.submit_batch([shot.request for shot in shots], idempotency_key=key).jobs
    except (InvalidRequest, NotFound) as error:
        blamed = re.match(r"jobs\.(\d+)[.:] ?(.*)", error.message, re.DOTALL)
        cause = f"{shots[int(blamed[1])].place}: {blamed[2]}" if blamed else error.message
        raise InvalidRequest(f"{cause}\nNothing was submitted.", code=error.code) from None


def _revived(client: Client, job: Job) -> Job:
    """Each key returns the retry that an earlier run made, so this walks to the latest before it makes one."""
    for _ in range(MOST_RETRIES):
        if job.status not in ("failed", "canceled"):
            break
        job = client.retry(job, idempotency_key=f"shots-retry-{job.id}")
    return job


def _read(client: Client, wanted: Iterable[tuple[str, str | None]]) -> dict[str, Job]:
    """Those that the farm still has."""
    found: dict[str, Job] = {}
    by_batch = defaultdict(list)
    for job_id, batch in wanted:
        by_batch[batch].append(job_id)
    for batch, ids in by_batch.items():
        if batch and len(ids) >= READ_AS_BATCH_FROM:
            with suppress(NotFound):
                found |= {job.id: job for job in client.get_batch(batch).jobs}
            continue
        for job_id in ids:
            with suppress(NotFound):
                found[job_id] = client.get(job_id)
    return found


def changes(client: Client, jobs: Sequence[Job]) -> Iterator[Job]:
    """Each job as it moves, and once when it has ended. One that was deleted ends as canceled.

    It waits on the job that should end next, and looks at all the others now and then, so that one that is stuck holds
    up no other. The longer that look takes, the rarer it is.
    """
    pending = {job.id: job for job in sorted(jobs, key=lambda job: -job.request.get("priority", 0)) if not job.done}
    yield from (job for job in jobs if job.done)
    patience, next_look = Patience(OUTAGE_SECONDS), time.monotonic() + 1
    while pending:
        try:
            if (began := time.monotonic()) < next_look:
                seen = [client.wait(next(iter(pending)), next_look - began)]
            else:
                found = _read(client, ((job.id, job.batch) for job in pending.values()))
                seen = [found.get(job.id) or job.model_copy(update={"status": "canceled"}) for job in pending.values()]
                next_look = time.monotonic() + max(1, 20 * (time.monotonic() - began))
            patience.reset()
        except (TimeoutError, NotFound):
            seen, next_look = [], 0
        except Unavailable as error:
            seen = []
            time.sleep(patience.pause(error))
        for job in seen:
            pending[job.id] = job
            if job.done:
                del pending[job.id]
            yield job


def save(client: Client, shot: Shot, job: Job, folder: OutputFolder) -> Iterator[tuple[Path, bool]]:
    """Each of its paths, and False where a file is in the way that the farm didn't write."""
    for index, path in enumerate(folder.paths(shot, job)):
        standing, sha256 = folder.standing(shot, path), job.outputs[index].sha256
        if standing == "missing":
            client.download(job, path, index)
        ours = standing != "foreign" or file_digest(path) == sha256  # the last run may have died before logging it
        if ours and standing != "saved":
            folder.remember_file(shot, path, sha256)
        yield path, ours
