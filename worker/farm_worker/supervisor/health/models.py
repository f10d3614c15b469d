"""The models that this worker can't serve for now, and when it tries each again."""

import time
from dataclasses import dataclass

from farm.spec.model_config import ModelConfig

FIRST_WAIT = 1
LONGEST_WAIT = 30
"""Between loads that fail at no cost to other jobs."""
COST_FACTOR = 10
"""A load that held the engine before it failed waits this many times as long, so it takes a tenth of it at most."""
HOPELESS_SECONDS = 60
"""For this long, a load that failed for good fails the model's jobs. Then the next job has it tried again."""
FIRST_REST = 10
LONGEST_REST = 600
FORGET_SECONDS = 600
"""Trouble is forgotten when no job has had the model tried again for this long."""


@dataclass(frozen=True)
class Trouble:
    version: int
    cause: str
    since: float
    failures: int
    retry_at: float
    hopeless: bool
    """Waiting won't mend it. If every worker says so, the model's jobs fail."""
    in_rendering: bool
    """It loaded, but the worker's own render with it failed."""


class ModelHealth:
    def __init__(self, wait_seconds: float) -> None:
        """A load that has kept failing for `wait_seconds` is hopeless, whatever its cause."""
        self._wait_seconds = wait_seconds
        self._troubles: dict[str, Trouble] = {}
        self._has_rendered_since_failing = False

    def troubles(self) -> dict[str, Trouble]:
        now = time.monotonic()
        troubles = list(self._troubles.items())
        return {model: trouble for model, trouble in troubles if now < trouble.retry_at + FORGET_SECONDS}

    def hopeless_versions(self) -> dict[str, int]:
        now = time.monotonic()
        troubles = self.troubles().items()
        return {model: trouble.version for model, trouble in troubles if trouble.hopeless and now < trouble.retry_at}

    def resting(self) -> str | None:
        """Why the whole worker seems broken: its own render failed, and no job has succeeded here since."""
        if self._has_rendered_since_failing:
            return None
        for trouble in self.troubles().values():
            if trouble.in_rendering and time.monotonic() < trouble.retry_at:
                return trouble.cause
        return None

    def may_try(self, config: ModelConfig) -> bool:
        """A new version, as when an admin adds the model again, is tried at once."""
        trouble = self._trouble_of(config)
        return trouble is None or time.monotonic() >= trouble.retry_at

    def load_failed(self, config: ModelConfig, cause: str, *, lasting: bool, engine_seconds: float = 0) -> None:
        """Note a failed load, and set when to try again.

        A model with a card has loaded before, here or elsewhere, so what stops it now isn't `lasting`.
        """
        now = time.monotonic()
        since, failures = self._streak(config)
        hopeless = (lasting and config.card is None) or now - since >= self._wait_seconds
        wait = HOPELESS_SECONDS if hopeless else _doubled(FIRST_WAIT, failures, LONGEST_WAIT)
        if failures > 1:
            wait = max(wait, min(COST_FACTOR * engine_seconds, LONGEST_REST))
        self._troubles[config.name] = Trouble(
            config.version, cause, since, failures, now + wait, hopeless=hopeless, in_rendering=False
        )

    def loaded(self, config: ModelConfig) -> None:
        trouble = self._trouble_of(config)
        if trouble is None or not trouble.in_rendering:
            self._troubles.pop(config.name, None)

    def self_test_failed(self, config: ModelConfig, fault: str) -> None:
        since, failures = self._streak(config)
        cause = f"The worker's own test render with {config.name} failed. {fault}"
        retry_at = time.monotonic() + _doubled(FIRST_REST, failures, LONGEST_REST)
        self._troubles[config.name] = Trouble(
            config.version, cause, since, failures, retry_at, hopeless=False, in_rendering=True
        )
        self._has_rendered_since_failing = False

    def rendered(self, model: str) -> None:
        self._troubles.pop(model, None)
        self._has_rendered_since_failing = True

    def _trouble_of(self, config: ModelConfig) -> Trouble | None:
        trouble = self.troubles().get(config.name)
        return trouble if trouble and trouble.version == config.version else None

    def _streak(self, config: ModelConfig) -> tuple[float, int]:
        """When the model began to fail, and how often it has, this time included."""
        if earlier := self._trouble_of(config):
            return earlier.since, earlier.failures + 1
        return time.monotonic(), 1


def _doubled(first: float, failures: int, longest: float) -> float:
    return float(min(first * 2 ** min(failures - 1, 20), longest))
