"""The models that a farm serves. Only admins give sources; everyone else gives names."""

import re
from dataclasses import dataclass

from farm.models import presets
from farm.server.db import Database, Tx, as_json
from farm.server.fleet import workers
from farm.server.storage import bundles
from farm.server.storage.bucket import Bucket
from farm.spec.card import Card, NewModel
from farm.spec.errors import Conflict, NotFound, suggest
from farm.spec.model_config import UPLOADED, ModelConfig
from farm.spec.values import refused
from farm.spec.weights import UploadedModel

GPU_DEFAULT = "wan2.2-5b"
CAPABLE_GPU_MB = 22_000
"""A little under what a 24 GB card reports."""
HUB_SOURCE = re.compile(r"\w[\w.-]*/\w[\w.-]*(/(\w[^/]*/)*[^/]+\.safetensors)?")
NEVER_LOADED = (".ckpt", ".pt", ".pth", ".bin", ".gguf")


def add(tx: Tx, model: NewModel, *, preset: bool = False) -> None:
    """Add or replace a model. A preset never replaces what an admin added, nor an unchanged copy of itself."""
    if model.source.endswith(NEVER_LOADED):
        raise refused("source", "Only safetensors is loaded. Convert the checkpoint to that.")
    if not (preset or model.source.startswith("/") or HUB_SOURCE.fullmatch(model.source)):
        hub = "a Hub id such as owner/name or owner/name/file.safetensors"
        raise refused("source", f"Give {hub}, or the absolute path of a folder or a .safetensors file.")
    _put(tx, model, preset, None)


def add_uploaded(db: Database, bucket: Bucket, model: UploadedModel) -> ModelConfig:
    with db.begin() as tx:
        bundle = bundles.gather(tx, model.files)
    for path in model.files:
        if path.endswith(".safetensors"):
            bundle.tensor_names(bucket, path, f"files.{path}")
    sha256 = bundles.seal(db, bucket, bundle)
    with db.begin() as tx:
        key = bundles.hold(tx, sha256, bundle)
        _put(tx, NewModel(name=model.name, source=UPLOADED + sha256, options=model.options), False, key)
        return get(tx, model.name)


def _put(tx: Tx, model: NewModel, preset: bool, key: str | None) -> None:
    tx.run(
        """INSERT INTO models AS m (name, source, options, preset, key)
           VALUES (%(name)s, %(source)s, %(options)s, %(preset)s, %(key)s)
           ON CONFLICT (name) DO UPDATE SET source = excluded.source, options = excluded.options, key = excluded.key,
               preset = excluded.preset, version = m.version + 1, card = NULL, removed = false
           WHERE NOT excluded.preset
              OR (m.preset AND (m.source, m.options) IS DISTINCT FROM (excluded.source, excluded.options))""",
        name=model.name,
        source=model.source,
        options=model.options.model_dump_json(exclude_unset=True),
        preset=preset,
        key=key,
    )


def add_presets(tx: Tx) -> None:
    for model in presets.presets():
        add(tx, model, preset=True)
    if (demo := get(tx, presets.DEMO)).source == presets.DEMO_SOURCE:
        publish_card(tx, demo, presets.demo_card())


def reload(tx: Tx, name: str, revision: str | None) -> ModelConfig:
    """Workers read its source afresh. The card goes, since that is what ties a Hub model to one commit."""
    if not HUB_SOURCE.fullmatch(_lock(tx, name).source) and revision:
        raise refused("revision", f"{name} is not from the Hub. Change its files, or upload it again.")
    tx.run(
        """UPDATE models SET version = version + 1, card = NULL, options = options || %(change)s::jsonb,
                             preset = preset AND %(unchanged)s WHERE name = %(name)s""",
        name=name,
        change=as_json({"revision": revision} if revision else {}),
        unchanged=not revision,
    )
    return get(tx, name)


def remove(tx: Tx, name: str, configured_default: str | None) -> None:
    """Its finished jobs stay. A removed preset doesn't come back with the next upgrade."""
    _lock(tx, name)
    if name in (presets.DEMO, configured_default or GPU_DEFAULT):
        raise Conflict(f"{name} is a default model of this farm, so it can be replaced but not removed.")
    unfinished = "SELECT 1 FROM jobs WHERE model = %(name)s AND status = '{}'"
    if tx.first(f"{unfinished.format('queued')} UNION ALL {unfinished.format('running')} LIMIT 1", name=name):
        raise Conflict(f"{name} has unfinished jobs. Wait for them, or cancel them.")
    tx.run(
        """UPDATE models SET removed = true, preset = false, version = version + 1, card = NULL, key = NULL
           WHERE name = %(name)s""",
        name=name,
    )


def _lock(tx: Tx, name: str) -> ModelConfig:
    if row := tx.first("SELECT * FROM models WHERE name = %(name)s AND NOT removed FOR UPDATE", name=name):
        return ModelConfig(**row)
    raise NotFound(_unknown(tx, name))


def entries(tx: Tx) -> list[ModelConfig]:
    return [ModelConfig(**row) for row in tx.all("SELECT * FROM models WHERE NOT removed ORDER BY name")]


@dataclass(frozen=True)
class Stamp:
    """It changes whenever a model's config does."""

    name: str
    version: int
    has_card: bool


def stamps(tx: Tx) -> list[Stamp]:
    return tx.all(Stamp, "SELECT name, version, card IS NOT NULL AS has_card FROM models ORDER BY name")


def versions(tx: Tx) -> dict[str, int]:
    """Of removed models too, which a worker may still hold."""
    return {row["name"]: row["version"] for row in tx.all("SELECT name, version FROM models")}


def get(tx: Tx, name: str) -> ModelConfig:
    """The lock keeps it from being removed before this transaction's jobs can be seen."""
    if row := tx.first("SELECT * FROM models WHERE name = %(name)s AND NOT removed FOR KEY SHARE", name=name):
        return ModelConfig(**row)
    raise refused("model", _unknown(tx, name))


def _unknown(tx: Tx, name: str) -> str:
    names = [row["name"] for row in tx.all("SELECT name FROM models WHERE NOT removed")]
    return f"There is no model '{name[:100]}'. {suggest(name, names)}"


def default_name(tx: Tx, configured: str | None) -> str:
    return configured or (GPU_DEFAULT if workers.largest_gpu_mb(tx) >= CAPABLE_GPU_MB else presets.DEMO)


def publish_card(tx: Tx, entry: ModelConfig, card: Card) -> None:
    tx.run(
        "UPDATE models SET card = %(card)s WHERE name = %(name)s AND version = %(version)s",
        name=entry.name,
        version=entry.version,
        card=as_json(card),
    )
