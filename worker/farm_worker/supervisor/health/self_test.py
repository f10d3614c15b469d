"""Tells a broken worker from a bad job.

A job that crashes, raises or comes out as NaN proves nothing: its account may have meant it to. It
only makes the worker render something of its own, and that render's result is the evidence.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass

import structlog

from farm.spec.model_config import ModelConfig
from farm_worker.protocol import Ended
from farm_worker.supervisor.health.models import ModelHealth

SUSPICIOUS = ("engine_crashed", "render_failed", "non_finite_output")
SPACING_FACTOR = 20
"""After a test that passed, the next waits this many times as long, so bad jobs can't fill the GPU with tests."""
LONGEST_SPACING = 300
log = structlog.get_logger()


@dataclass(frozen=True)
class Running:
    config: ModelConfig
    since: float


class SelfTests:
    def __init__(self, health: ModelHealth) -> None:
        self._health = health
        self._suspects: dict[str, ModelConfig] = {}
        self._not_before = 0.0
        self.running: Running | None = None

    def observe(self, config: ModelConfig, ended: Ended) -> None:
        if ended.how == "rendered":
            self._suspects.pop(config.name, None)
            self._health.rendered(config.name)
        elif ended.cause and ended.cause.code in SUSPICIOUS and self._health.may_try(config):
            self.suspect(config)

    def suspect(self, config: ModelConfig) -> None:
        """Test the model when it is next on the device."""
        self._suspects[config.name] = config

    def begin_next(self, on_device: Collection[str]) -> str | None:
        """The model to test now, if any."""
        if self.running or time.monotonic() < self._not_before:
            return None
        for name in self._suspects:
            if name in on_device:
                self.running = Running(self._suspects[name], time.monotonic())
                return name
        return None

    def finish(self, fault: str | None) -> None:
        if self.running is None:
            return
        config = self.running.config
        now = time.monotonic()
        if fault is None:
            self._not_before = now + min(SPACING_FACTOR * (now - self.running.since), LONGEST_SPACING)
        else:
            self._health.self_test_failed(config, fault)
            log.error("self_test_failed", model=config.name, cause=fault)
        self._suspects.pop(config.name, None)
        self.running = None

    def on_death(self, cause: str, *, had_jobs: bool) -> None:
        """The test is to blame for a crash only if it had the engine to itself."""
        if had_jobs:
            self.running = None
        else:
            self.finish(cause)
