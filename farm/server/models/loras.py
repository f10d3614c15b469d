"""The LoRAs that a farm serves. Admins upload them; everyone else gives names."""

import hashlib
import re
from typing import Any

from farm.server.db import Database, Tx
from farm.server.jobs.artifacts import Artifact
from farm.server.storage import bundles
from farm.server.storage.bucket import Bucket
from farm.spec.card import Card
from farm.spec.errors import NotFound, suggest
from farm.spec.request import JobRequest
from farm.spec.values import refused
from farm.spec.weights import Expert, Lora, NewLora

ADAPTER_NAMES = re.compile("lora|lokr|hada_", re.IGNORECASE)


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
        if not any(map(ADAPTER_NAMES.search, bundle.tensor_names(bucket, file_name(expert), param))):
            raise refused(param, "None of its tensors is a LoRA's. Add a whole checkpoint as a model instead.")
    sha256 = bundles.seal(db, bucket, bundle)
    with db.begin() as tx:
        row = tx.one(
            """INSERT INTO loras (name, key, bundle, experts, bytes, about, pinned)
               VALUES (%(name)s, %(key)s, %(bundle)s, %(experts)s, %(size)s, %(about)s, %(pinned)s)
               ON CONFLICT (name) DO UPDATE SET (key, bundle, experts, bytes, about, pinned, created_at) = (
                   excluded.key, excluded.bundle, excluded.experts, excluded.bytes, excluded.about, excluded.pinned,
                   now()) RETURNING *""",
            **lora.model_dump(include={"name", "about", "pinned"}),
            key=bundles.hold(tx, sha256, bundle),
            bundle=sha256,
            experts=list(filter(None, files)),
            size=bundle.size,
        )
    return Lora(**row)


def listed(tx: Tx) -> list[Lora]:
    return [Lora(**row) for row in tx.all("SELECT * FROM loras ORDER BY name")]


def pin(tx: Tx, name: str, pinned: bool) -> Lora:
    statement = "UPDATE loras SET pinned = %(pinned)s WHERE name = %(name)s RETURNING *"
    if row := tx.first(statement, name=name, pinned=pinned):
        return Lora(**row)
    raise NotFound(_unknown(tx, name))


def remove(tx: Tx, name: str) -> None:
    if not tx.run("DELETE FROM loras WHERE name = %(name)s", name=name):
        raise NotFound(_unknown(tx, name))


def pinned_bundles(tx: Tx) -> set[str]:
    return {row["bundle"] for row in tx.all("SELECT bundle FROM loras WHERE pinned")}


def bind(tx: Tx, request: JobRequest, card: Card | None) -> list[Artifact]:
    """Ties a request's LoRAs to their files, so that removing or replacing one later can't change the job."""
    bound = []
    for position, use in enumerate(request.loras):
        row = tx.first("SELECT key, name, bundle, experts FROM loras WHERE name = %(name)s FOR SHARE", name=use.name)
        if row is None:
            raise refused(f"loras.{position}.name", _unknown(tx, use.name))
        bound.append(Artifact("lora", 0, row.pop("key"), row, position))
        if card:
            check_fit(row, position, card)
    return bound


def check_fit(facts: dict[str, Any], position: int, card: Card) -> None:
    """A guess at the expert would give a plausible, wrong result."""
    param, name = f"loras.{position}.name", facts["name"]
    if card.loras == "experts" and not facts["experts"]:
        advice = f"Add it again with `farm loras add {name} --high FILE --low FILE`; one of the two may be left out."
        raise refused(param, f"This model has two experts, and '{name}' doesn't say which it is for. {advice}")
    if card.loras == "single" and facts["experts"]:
        raise refused(param, f"'{name}' is for a model with two experts, and this one has a single denoiser.")


def _unknown(tx: Tx, name: str) -> str:
    return f"There is no LoRA '{name[:100]}'. {suggest(name, [lora.name for lora in listed(tx)])}"
