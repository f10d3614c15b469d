"""After a restore: finds what the database promises and the bucket no longer has, and takes those promises back.

Windows and journals need none of this, since a worker makes again whichever it finds missing.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Table, column, delete, exists, literal, or_, select, table

from farm.server.db import Tx, schema
from farm.server.fleet import invites
from farm.server.jobs import artifacts, removal
from farm.server.services import Services
from farm.server.storage import files
from farm.spec.errors import NotFound
from farm.spec.job import FINAL, Status

PAGE = 1000
THREADS = 16

Kind = Literal["job", "output", "poster", "preview", "stream", "upload", "input", "lora", "model", "invite"]
REMEDIES: dict[Kind, str] = {
    "job": "All of its outputs are gone. --apply deletes the job.",
    "output": "Some of its outputs are gone. --apply lists only the others.",
    "poster": "A poster is gone. --apply removes its link.",
    "preview": "Its preview is gone. --apply removes its link.",
    "stream": "Part of its HLS stream is gone. --apply removes the stream.",
    "upload": "The upload is gone. --apply deletes its id.",
    "input": "An input or a LoRA of this unfinished job is gone. Unless that came from a URL, submit the job again.",
    "lora": "Its weights are gone. Add it again, or remove it.",
    "model": "Its uploaded weights are gone. Add it again, or remove it.",
    "invite": "Its Postgres role is gone. --apply revokes it; invite that machine again.",
}

WEIGHT_TABLES: dict[Kind, Table] = {"lora": schema.loras, "model": schema.models}
PG_ROLES = table("pg_roles", column("rolname"))


@dataclass(frozen=True, order=True)
class Loss:
    kind: Kind
    name: str
    """The id or name of the job, upload, LoRA, model or invite."""
    account_id: int | None = None


@dataclass(frozen=True)
class _Reference:
    """A job's reference to an object."""

    job_id: str
    account_id: int
    status: Status
    role: artifacts.Role


@dataclass(frozen=True)
class Survey:
    losses: list[Loss]
    missing_keys: frozenset[str]


def survey(services: Services) -> Survey:
    """Ask the bucket for every recorded object. This changes nothing."""
    losses: set[Loss] = set()
    missing: set[str] = set()
    with ThreadPoolExecutor(THREADS) as pool:
        for keys in _recorded_keys(services):
            sizes = pool.map(services.bucket.size, keys)
            gone = [key for key, size in zip(keys, sizes, strict=True) if size is None]
            if not gone:
                continue
            missing.update(gone)
            with services.db.read() as tx:
                losses.update(_job_losses(tx, gone), _upload_losses(tx, gone), _weight_losses(tx, gone))
    with services.db.read() as tx:
        losses = {_widened(tx, loss, missing) for loss in losses}
        losses.update(_invites_without_roles(tx))
    return Survey(_without_parts_of_lost_jobs(losses), frozenset(missing))


def apply(services: Services, found: Survey) -> None:
    """Remove the records that would give dead links. Each loss is one transaction."""
    for loss in found.losses:
        with suppress(NotFound):  # Its owner has deleted it meanwhile.
            if loss.kind == "invite":
                invites.revoke(services, loss.name)
                continue
            with services.db.begin() as tx:
                _forget(tx, loss, found.missing_keys)


def _recorded_keys(services: Services) -> Iterator[list[str]]:
    key = schema.objects.c.key
    after = ""
    while True:
        with services.db.read() as tx:
            keys = tx.all(str, select(key).where(key > after).order_by(key).limit(PAGE))
        if not keys:
            return
        yield keys
        after = keys[-1]


def _job_losses(tx: Tx, keys: list[str]) -> Iterator[Loss]:
    held = schema.artifacts
    references = select(held.c.job_id, held.c.role, schema.jobs.c.account_id, schema.jobs.c.status)
    for reference in tx.all(_Reference, references.join(schema.jobs).where(held.c.key.in_(keys))):
        if kind := _kind_of_loss(reference.role, reference.status):
            yield Loss(kind, reference.job_id, reference.account_id)


def _upload_losses(tx: Tx, keys: list[str]) -> list[Loss]:
    uploads = schema.files
    columns = select(literal("upload").label("kind"), uploads.c.id.label("name"), uploads.c.account_id)
    return tx.all(Loss, columns.where(uploads.c.key.in_(keys)))


def _weight_losses(tx: Tx, keys: list[str]) -> Iterator[Loss]:
    """The LoRAs and models that have lost their manifest, or a piece that it lists."""
    manifests = select(schema.holds.c.holder).where(schema.holds.c.key.in_(keys))
    for kind, weights in WEIGHT_TABLES.items():
        broken = or_(weights.c.key.in_(keys), weights.c.key.in_(manifests))
        for name in tx.all(str, select(weights.c.name).where(broken)):
            yield Loss(kind, name)


def _kind_of_loss(role: artifacts.Role, status: Status) -> Kind | None:
    """What a missing artifact costs its job. None if a worker would make it again, or nothing needs it."""
    finished = status in FINAL
    match role:
        case "output" | "poster" | "preview":
            return role
        case "stream" if finished:
            return role
        case "input" | "lora" if not finished:
            return "input"
    return None


def _widened(tx: Tx, loss: Loss, missing: set[str]) -> Loss:
    """The loss of the whole job, if a job that lost an output has none left."""
    if loss.kind != "output":
        return loss
    if any(output.key not in missing for output in artifacts.of(tx, loss.name, ["output"])):
        return loss
    return Loss("job", loss.name, loss.account_id)


def _invites_without_roles(tx: Tx) -> list[Loss]:
    invite = schema.invites.c
    has_role = exists().where(PG_ROLES.c.rolname == invite.id)
    return [Loss("invite", name) for name in tx.all(str, select(invite.id).where(~invite.revoked, ~has_role))]


def _without_parts_of_lost_jobs(losses: set[Loss]) -> list[Loss]:
    lost_jobs = {loss.name for loss in losses if loss.kind == "job"}
    return sorted(loss for loss in losses if loss.kind == "job" or loss.name not in lost_jobs)


def _forget(tx: Tx, loss: Loss, missing: frozenset[str]) -> None:
    if loss.account_id is None:  # A LoRA or a model, which only an admin can bring back.
        return
    match loss.kind:
        case "job":
            removal.delete(tx, loss.account_id, loss.name)
        case "upload":
            files.delete(tx, loss.account_id, loss.name)
        case "stream":
            artifacts.drop(tx, loss.name, ["stream"])
        case "output" | "poster" | "preview":
            keys = [artifact.key for artifact in artifacts.of(tx, loss.name, [loss.kind]) if artifact.key in missing]
            held = schema.artifacts
            tx.run(delete(held).where(held.c.job_id == loss.name, held.c.key.in_(keys)))
