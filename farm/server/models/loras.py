"""The LoRAs that a farm serves. Admins upload them; everyone else gives names."""

import hashlib
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, delete, func, select, update
from sqlalchemy.dialects.postgresql import insert

from farm.server.accounts.keys import Caller
from farm.server.accounts.restrictions import is_visible, viewer_of
from farm.server.db import Database, Tx
from farm.server.db.schema import loras
from farm.server.storage import bundles
from farm.server.storage.bucket import Bucket
from farm.spec.card import Card
from farm.spec.errors import NotFound, suggest
from farm.spec.request import JobRequest
from farm.spec.values import refused
from farm.spec.weights import ADAPTER_TENSOR, Expert, Lora, NewLora

VISIBLE = select(loras).where(is_visible("lora", loras.c.name))
LOCK_BY_NAME = VISIBLE.where(loras.c.name == bindparam("name")).with_for_update(read=True)


@dataclass(frozen=True)
class _LoraRow:
    key: str
    bundle: str
    experts: list[Expert]


def file_name(expert: Expert | None) -> str:
    return f"{expert or 'lora'}.safetensors"


def identity(bundle: str, expert: Expert | None) -> str:
    """A hash that changes whenever that file does."""
    return hashlib.sha256(f"{bundle}/{file_name(expert)}".encode()).hexdigest()


def add(db: Database, bucket: Bucket, lora: NewLora) -> Lora:
    """Add or replace one. Jobs that were submitted with the old files keep them."""
    given: dict[Expert | None, list[str] | None] = {None: lora.file, "high": lora.high, "low": lora.low}
    files = {expert: pieces for expert, pieces in given.items() if pieces}
    with db.begin() as tx:
        bundle = bundles.gather(tx, {file_name(expert): pieces for expert, pieces in files.items()})
    for expert in files:
        param = expert or "file"
        tensor_names = bundle.tensor_names(bucket, file_name(expert), param)
        if not any(ADAPTER_TENSOR.search(name) for name in tensor_names):
            raise refused(param, "None of its tensors is a LoRA's. Add a whole checkpoint as a model instead.")
    sha256 = bundles.seal(db, bucket, bundle)
    with db.begin() as tx:
        values = {
            "key": bundles.hold(tx, sha256, bundle),
            "bundle": sha256,
            "experts": [expert for expert in files if expert],
            "bytes": bundle.size,
            "about": lora.about,
            "pinned": lora.pinned,
            "created_at": func.now(),
        }
        statement = insert(loras).values(name=lora.name, **values)
        upsert = statement.on_conflict_do_update(index_elements=["name"], set_=values)
        return tx.one(Lora, upsert.returning(loras))


def listed(tx: Tx, caller: Caller | None = None) -> list[Lora]:
    """List the LoRAs; given a caller, without those that are private to others."""
    return tx.all(Lora, VISIBLE.order_by(loras.c.name), viewer=viewer_of(caller))


def pin(tx: Tx, name: str, *, pinned: bool) -> Lora:
    statement = update(loras).where(loras.c.name == name).values(pinned=pinned)
    lora = tx.first(Lora, statement.returning(loras))
    if lora is None:
        raise NotFound(_unknown(tx, name))
    return lora


def remove(tx: Tx, name: str) -> None:
    if not tx.run(delete(loras).where(loras.c.name == name)):
        raise NotFound(_unknown(tx, name))


def pinned_bundles(tx: Tx) -> set[str]:
    return set(tx.all(str, select(loras.c.bundle).where(loras.c.pinned)))


@dataclass(frozen=True)
class BoundLora:
    """A LoRA as a job keeps it, so that removing or replacing it later can't change the job."""

    key: str
    facts: dict[str, Any]


def bind(tx: Tx, caller: Caller, request: JobRequest, card: Card | None) -> list[BoundLora]:
    """Find a request's LoRAs, in its order, and lock them against removal."""
    bound = []
    for position, use in enumerate(request.loras):
        row = tx.first(_LoraRow, LOCK_BY_NAME, name=use.name, viewer=viewer_of(caller))
        if row is None:
            raise refused(f"loras.{position}.name", _unknown(tx, use.name, caller))
        facts = {"name": use.name, "bundle": row.bundle, "experts": row.experts}
        if card:
            check_fit(facts, position, card)
        bound.append(BoundLora(row.key, facts))
    return bound


def check_fit(facts: dict[str, Any], position: int, card: Card) -> None:
    """Refuse a LoRA whose experts aren't the model's. A guess would give a plausible, wrong result."""
    param = f"loras.{position}.name"
    name = facts["name"]
    if card.loras == "experts" and not facts["experts"]:
        advice = f"Add it again with `farm loras add {name} --high FILE --low FILE`; one of the two may be left out."
        raise refused(param, f"This model has two experts, and '{name}' doesn't say which it is for. {advice}")
    if card.loras == "single" and facts["experts"]:
        raise refused(param, f"'{name}' is for a model with two experts, and this one has a single denoiser.")


def _unknown(tx: Tx, name: str, caller: Caller | None = None) -> str:
    return f"There is no LoRA '{name[:100]}'. {suggest(name, [lora.name for lora in listed(tx, caller)])}"
