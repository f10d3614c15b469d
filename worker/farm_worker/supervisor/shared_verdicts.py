"""Passes verdicts between the engine and Postgres. One that an outage loses is only worked out again."""

import structlog

from farm.server.db import Database
from farm.server.models import verdicts
from farm.spec.errors import Unavailable
from farm.spec.model_config import ModelConfig
from farm.spec.verdicts import Verdict

log = structlog.get_logger()


def fetch(db: Database, config: ModelConfig) -> tuple[Verdict, ...]:
    try:
        with db.read() as tx:
            return tuple(verdicts.of_model(tx, config.name))
    except Unavailable:
        return ()


def publish(db: Database, config: ModelConfig, verdict: Verdict) -> None:
    dropped = {check.speed_up: check.reason for check in verdict.checks if not check.kept}
    log.info("verified", model=config.name, part=verdict.part, quality=verdict.quality, dropped=dropped)
    try:
        with db.begin() as tx:
            verdicts.store(tx, config, verdict)
    except Unavailable as error:
        log.warning("verdict_not_stored", model=config.name, cause=error.message)
