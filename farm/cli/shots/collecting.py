"""Follows the jobs of a shot list, and saves their outputs as they come."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from farm.cli.shots.folder import JobEntry, OutputFolder
from farm.cli.shots.shot import Shot
from farm.cli.shots.sources import file_digest
from farm.client import Client
from farm.client.retries import OUTAGE_SECONDS, Retries
from farm.spec.errors import NotFound, Unavailable
from farm.spec.job import Job

READ_AS_BATCH_FROM = 4
"""Fewer jobs of one batch than this are read one by one."""
REST_FACTOR = 20
"""After reading every pending job, it rests for this many times as long as that took, and at least a second."""


@dataclass(frozen=True)
class SavedFile:
    path: Path
    blocked: bool
    """A file that the farm didn't write is in the way."""


def read_jobs(client: Client, wanted: Iterable[JobEntry]) -> dict[str, Job]:
    """Read those of the jobs that the farm still has."""
    by_batch = defaultdict(list)
    for entry in wanted:
        by_batch[entry.batch].append(entry.id)
    found: dict[str, Job] = {}
    for batch, job_ids in by_batch.items():
        if batch and len(job_ids) >= READ_AS_BATCH_FROM:
            with suppress(NotFound):
                found |= {job.id: job for job in client.get_batch(batch).jobs}
            continue
        for job_id in job_ids:
            with suppress(NotFound):
                found[job_id] = client.get(job_id)
    return found


def changes(client: Client, jobs: Sequence[Job]) -> Iterator[Job]:
    """Yield each job as it moves, and once when it has ended.

    It waits on the job that should end next, and reads all the others now and then, so that one that is stuck
    holds up no other.
    """
    yield from (job for job in jobs if job.done)
    in_turn = sorted(jobs, key=lambda job: -job.request.get("priority", 0))
    pending = {job.id: job for job in in_turn if not job.done}
    retries = Retries(OUTAGE_SECONDS)
    read_all_at = time.monotonic() + 1
    while pending:
        began = time.monotonic()
        try:
            if began < read_all_at:
                next_id = next(iter(pending))
                readings = [client.wait(next_id, timeout=read_all_at - began)]
            else:
                readings = _read_again(client, list(pending.values()))
                took = time.monotonic() - began
                read_all_at = time.monotonic() + max(1, REST_FACTOR * took)
        except (TimeoutError, NotFound):
            read_all_at = began
            continue
        except Unavailable as error:
            time.sleep(retries.delay_after(error))
            continue
        retries.reset()
        for job in readings:
            if job.done:
                del pending[job.id]
            else:
                pending[job.id] = job
            yield job


def _read_again(client: Client, jobs: Sequence[Job]) -> list[Job]:
    """The jobs as they are now. One that was deleted counts as canceled."""
    found = read_jobs(client, (JobEntry(job.id, job.batch) for job in jobs))
    return [found.get(job.id) or job.model_copy(update={"status": "canceled"}) for job in jobs]


def save(client: Client, shot: Shot, job: Job, folder: OutputFolder) -> Iterator[SavedFile]:
    """Download each of a job's outputs that the folder lacks."""
    for index, path in enumerate(folder.paths(shot, job)):
        sha256 = job.outputs[index].sha256
        state = folder.state_of(shot, path)
        # A file that isn't in the log may yet be this output: the last run may have died before logging it.
        if state == "foreign" and file_digest(path) != sha256:
            yield SavedFile(path, blocked=True)
            continue
        if state == "missing":
            client.download(job, path, index)
        if state != "saved":
            folder.log_file(shot, path, sha256)
        yield SavedFile(path, blocked=False)
