"""A retry is a new job with the same request, which goes on from the old one's segments."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial

from farm.server.accounts.keys import Caller
from farm.server.db import Row, Tx
from farm.server.jobs import batches
from farm.server.jobs.artifacts import SEGMENT_ROLES, Artifact
from farm.server.jobs.inputs import Binder, Bound
from farm.server.jobs.submit import Intake, check_room, new_row
from farm.server.models import registry
from farm.server.storage import files
from farm.spec.errors import Conflict, NotFound
from farm.spec.request import JobRequest

RETRIABLE = ("failed", "canceled")
OLD = "SELECT id, seq, status, model, request, edition FROM jobs j WHERE account_id + 0 = %(account)s"


def job(tx: Tx, intake: Intake, caller: Caller, job_id: str) -> list[Row]:
    if (old := tx.first(f"{OLD} AND id = %(id)s FOR KEY SHARE", id=job_id, account=caller.account_id)) is None:
        raise NotFound("There is no such job.")
    if old["status"] not in RETRIABLE:
        raise Conflict(f"Only a failed or canceled job can be retried. This one is {old['status']}.")
    return _again(tx, intake, caller, [old], None)


def batch(tx: Tx, intake: Intake, caller: Caller, batch_id: str, new_id: str) -> list[Row]:
    """Jobs that have been retried are left out, so that asking twice doesn't render twice."""
    batches.summary(tx, caller.account_id, batch_id)
    tx.lock(batch_id)
    old = tx.all(
        f"""{OLD} AND batch_id = %(id)s AND status = ANY(%(retriable)s)
            AND NOT EXISTS (SELECT FROM jobs WHERE retry_of = j.id OFFSET 0) ORDER BY seq FOR KEY SHARE""",
        id=batch_id,
        account=caller.account_id,
        retriable=list(RETRIABLE),
    )
    if not old:
        raise Conflict("The batch has no failed or canceled job that hasn't been retried already.")
    if url := batches.webhook_of(tx, batch_id):
        batches.watch(tx, caller.account_id, new_id, url)
    return _again(tx, intake, caller, old, new_id)


def _again(tx: Tx, intake: Intake, caller: Caller, old: Sequence[Row], batch_id: str | None) -> list[Row]:
    check_room(tx, caller, len(old))
    entry_of, successor = cache(partial(registry.get, tx)), cache(partial(_successor, tx))
    binder, kept, jobs = Binder(tx, caller.account_id), _kept(tx, old), []
    for row in tx.paced(old):
        request = JobRequest.read(row["request"])
        intake.screen(request, caller)
        held = {artifact.facts["name"] for artifact in kept[row["id"]] if artifact.role == "input"}
        moved = {name: successor(source) for name, source in request.inputs.items() if name not in held}
        bound = binder.bind(request.model_copy(update={"inputs": request.inputs | moved}), held)
        bound = Bound(bound.request, bound.artifacts + kept[row["id"]], bound.waits)
        origin = {"retry_of": row["id"], "edition": row["edition"]}
        jobs.append((new_row(bound, entry_of(row["model"]).card) | origin, bound))
    retries = intake.insert(tx, caller, jobs, batch_id)
    files.share_with_retries(tx, [retry["id"] for retry in retries])
    return retries


def _kept(tx: Tx, old: Sequence[Row]) -> dict[str, list[Artifact]]:
    kept = defaultdict(list)
    statement = "SELECT * FROM artifacts WHERE job_id = ANY(%(ids)s) AND role = ANY(%(roles)s)"
    for row in tx.all(statement, ids=[row["id"] for row in old], roles=["input", "lora", *SEGMENT_ROLES]):
        job_id = row.pop("job_id")
        kept[job_id].append(Artifact(**row))
    return kept


def _successor(tx: Tx, source: str) -> str:
    """A stage whose source failed takes that job's latest retry in its place."""
    while newer := tx.first("SELECT id FROM jobs WHERE retry_of = %(id)s ORDER BY seq DESC LIMIT 1", id=source):
        source = newer["id"]
    return source
