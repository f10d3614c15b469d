"""The stored verdicts on each model's speed-ups, which spare every other worker the verifying."""

from sqlalchemy import delete, func, select
from sqlalchemy.dialects.postgresql import insert

from farm.server.db import Tx
from farm.server.db.schema import models, verdicts
from farm.spec.model_config import ModelConfig
from farm.spec.verdicts import Verdict

MOST_VERDICTS = 200
"""Of one model. Users choose LoRAs and their scales freely, and each choice may bring a verdict."""


def of_model(tx: Tx, name: str) -> list[Verdict]:
    """List a model's verdicts, oldest first."""
    stored = select(verdicts.c.verdict).where(verdicts.c.model == name).order_by(verdicts.c.stored_at)
    return [Verdict(**row["verdict"]) for row in tx.all(dict, stored)]


def store(tx: Tx, config: ModelConfig, verdict: Verdict) -> None:
    """Store a verdict in place of any with its key. One on weights or options that have been replaced is dropped."""
    same_version = select(models).where(models.c.name == config.name, models.c.version == config.version)
    present = tx.first(ModelConfig, same_version.with_for_update(read=True))
    if present is None or (present.card and present.card.revision != verdict.revision):
        return
    row = insert(verdicts).values(model=config.name, key=verdict.key, revision=verdict.revision, verdict=verdict)
    replacement = {"revision": verdict.revision, "verdict": row.excluded.verdict, "stored_at": func.clock_timestamp()}
    tx.run(row.on_conflict_do_update(index_elements=[verdicts.c.model, verdicts.c.key], set_=replacement))
    _forget_oldest(tx, config.name)


def _forget_oldest(tx: Tx, name: str) -> None:
    of_this_model = verdicts.c.model == name
    oldest = select(verdicts.c.key).where(of_this_model).order_by(verdicts.c.stored_at.desc()).offset(MOST_VERDICTS)
    tx.run(delete(verdicts).where(of_this_model, verdicts.c.key.in_(oldest)))
