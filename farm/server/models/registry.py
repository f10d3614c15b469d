"""The models that a farm serves. Only admins give sources; everyone else gives names."""

import re
from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, literal, select, tuple_, update
from sqlalchemy.dialects.postgresql import insert

from farm.models import presets
from farm.server.accounts.keys import Caller
from farm.server.accounts.restrictions import is_visible, viewer_of
from farm.server.db import ByIndex, Database, Tx
from farm.server.db.schema import JSONB, models
from farm.server.fleet import workers
from farm.server.models import stored_options
from farm.server.storage import bundles
from farm.server.storage.bucket import Bucket
from farm.spec.card import Card, NewModel, Options
from farm.spec.errors import Conflict, NotFound, suggest
from farm.spec.model_config import UPLOADED, ModelConfig
from farm.spec.values import refused
from farm.spec.weights import UploadedModel

GPU_DEFAULT = "wan2.2-5b"
CAPABLE_GPU_MB = 22_000
"""A little under what a 24 GB card reports."""
HUB_SOURCE = re.compile(r"\w[\w.-]*/\w[\w.-]*(/(\w[^/]*/)*[^/]+\.(safetensors|gguf))?")
NEVER_LOADED = (".ckpt", ".pt", ".pth", ".bin")

COLUMNS = models.c["name", "version", "source", "options", "card", "preset"]
IS_SERVED = ~models.c.removed & is_visible("model", models.c.name)
SERVED = select(*COLUMNS).where(IS_SERVED)
NAMED = SERVED.where(models.c.name == bindparam("name"))
KEEP = NAMED.with_for_update(read=True, key_share=True)
STAMPS = select(models.c.name, models.c.version, models.c.card.is_not(None).label("has_card")).order_by(models.c.name)
# Two tests, so that each can use a partial index.
HAS_UNFINISHED_JOBS = ByIndex("""
SELECT EXISTS (SELECT FROM jobs WHERE model = %(name)s AND status = 'queued')
    OR EXISTS (SELECT FROM jobs WHERE model = %(name)s AND status = 'running')""")


@dataclass(frozen=True)
class Stamp:
    """It changes whenever a model's config does."""

    name: str
    version: int
    has_card: bool


@dataclass(frozen=True)
class _Row:
    name: str
    version: int
    source: str
    options: dict[str, Any]
    card: dict[str, Any] | None
    preset: bool

    def config(self) -> ModelConfig:
        options = stored_options.unpacked(self.options)
        if self.preset and (memory := presets.memory_of(self.name)):
            options = options | {"memory": memory}
        card = Card.model_validate(self.card) if self.card else None
        return ModelConfig(
            name=self.name, version=self.version, source=self.source, options=Options(**options), card=card
        )


def get(tx: Tx, name: str, caller: Caller | None = None) -> ModelConfig:
    """A model that a request names. A lock keeps it from being removed before this transaction's jobs can be seen.

    Given a caller, a model that is private to others is unknown.
    """
    if row := tx.first(_Row, KEEP, name=name, viewer=viewer_of(caller)):
        return row.config()
    raise refused("model", _unknown(tx, name, caller))


def configs(tx: Tx, caller: Caller | None = None) -> list[ModelConfig]:
    rows = tx.all(_Row, SERVED.order_by(models.c.name), viewer=viewer_of(caller))
    return [row.config() for row in rows]


def names(tx: Tx, caller: Caller | None = None) -> list[str]:
    return tx.all(str, select(models.c.name).where(IS_SERVED), viewer=viewer_of(caller))


def names_with_removed(tx: Tx, caller: Caller) -> list[str]:
    """List in order the models that finished jobs may name, less those that are private to others."""
    visible = select(models.c.name).where(is_visible("model", models.c.name))
    return tx.all(str, visible.order_by(models.c.name), viewer=viewer_of(caller))


def stamps(tx: Tx) -> list[Stamp]:
    """Read the stamp of every model. Removed ones are included, since a worker may still hold them."""
    return tx.all(Stamp, STAMPS)


def default_name(tx: Tx, configured: str | None) -> str:
    if configured:
        return configured
    return GPU_DEFAULT if workers.largest_gpu_mb(tx) >= CAPABLE_GPU_MB else presets.DEMO


def add(tx: Tx, model: NewModel, *, preset: bool = False) -> None:
    """Add or replace a model. A preset never replaces what an admin added, nor an unchanged copy of itself."""
    if model.source.endswith(NEVER_LOADED):
        raise refused("source", "Only safetensors and GGUF are loaded. Convert the checkpoint to safetensors.")
    if not (preset or model.source.startswith("/") or HUB_SOURCE.fullmatch(model.source)):
        hub = "a Hub id such as owner/name or owner/name/file.safetensors"
        raise refused("source", f"Give {hub}, or the absolute path of a folder, or a .safetensors or .gguf file.")
    _put(tx, model, preset=preset, key=None)


def add_uploaded(db: Database, bucket: Bucket, model: UploadedModel) -> ModelConfig:
    with db.begin() as tx:
        bundle = bundles.gather(tx, model.files)
    for path in model.files:
        bundle.check_weights(bucket, path, f"files.{path}")
    sha256 = bundles.seal(db, bucket, bundle)
    with db.begin() as tx:
        key = bundles.hold(tx, sha256, bundle)
        _put(tx, NewModel(name=model.name, source=UPLOADED + sha256, options=model.options), preset=False, key=key)
        return get(tx, model.name)


def add_presets(tx: Tx) -> None:
    for model in presets.presets():
        add(tx, model, preset=True)
    cards = {presets.DEMO_SOURCE: presets.demo_card(), presets.SMOOTH_SOURCE: presets.SMOOTH_CARD}
    for config in configs(tx):
        if config.source in cards:
            publish_card(tx, config, cards[config.source])


def publish_card(tx: Tx, config: ModelConfig, card: Card) -> None:
    tx.run(update(models).where(models.c.name == config.name, models.c.version == config.version).values(card=card))


def reload(tx: Tx, name: str, revision: str | None) -> ModelConfig:
    """Have workers read its source afresh. The card goes, since that is what ties a Hub model to one commit."""
    config = _lock(tx, name)
    change = update(models).where(models.c.name == name).values(version=models.c.version + 1, card=None)
    if revision:
        if not HUB_SOURCE.fullmatch(config.source):
            raise refused("revision", f"{name} is not from the Hub. Change its files, or upload it again.")
        change = change.values(options=models.c.options.concat(literal({"revision": revision}, JSONB)), preset=False)
    tx.run(change)
    return get(tx, name)


def pause(tx: Tx, name: str, *, paused: bool) -> None:
    """Stop its jobs from starting, or let them. Its running jobs go on, and new ones are still accepted."""
    tx.run(update(models).where(models.c.name == get(tx, name).name).values(paused=paused))


def remove(tx: Tx, name: str, configured_default: str | None) -> None:
    """Remove a model. Its finished jobs stay. A removed preset doesn't come back with the next upgrade."""
    _lock(tx, name)
    if name in (presets.DEMO, configured_default or GPU_DEFAULT):
        raise Conflict(f"{name} is a default model of this farm, so it can be replaced but not removed.")
    if tx.one(bool, HAS_UNFINISHED_JOBS, name=name):
        raise Conflict(f"{name} has unfinished jobs. Wait for them, or cancel them.")
    removed = update(models).values(removed=True, preset=False, version=models.c.version + 1, card=None, key=None)
    tx.run(removed.where(models.c.name == name))


def _put(tx: Tx, model: NewModel, *, preset: bool, key: str | None) -> None:
    options = stored_options.packed(model.options)
    statement = insert(models).values(name=model.name, source=model.source, options=options, preset=preset, key=key)
    new = statement.excluded
    differs = tuple_(models.c.source, models.c.options).is_distinct_from(tuple_(new.source, new.options))
    replacement = {
        "source": new.source,
        "options": new.options,
        "key": new.key,
        "preset": new.preset,
        "version": models.c.version + 1,
        "card": None,
        "removed": False,
    }
    only_if = models.c.preset & differs if preset else None
    tx.run(statement.on_conflict_do_update(index_elements=[models.c.name], set_=replacement, where=only_if))


def _lock(tx: Tx, name: str) -> ModelConfig:
    if row := tx.first(_Row, NAMED.with_for_update(), name=name, viewer=None):
        return row.config()
    raise NotFound(_unknown(tx, name))


def _unknown(tx: Tx, name: str, caller: Caller | None = None) -> str:
    return f"There is no model '{name[:100]}'. {suggest(name, names(tx, caller))}"
