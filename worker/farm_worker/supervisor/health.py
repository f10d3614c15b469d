"""A worker's opinion of itself: which models it can't serve, and whether it should rest."""

import time
from collections import Counter
from dataclasses import dataclass

from farm.spec.model_config import ModelConfig
from farm_worker.protocol import Ended

UNFIT_SECONDS = 60
LOAD_CRASHES = 3
FAILING_JOBS, FAILING_ATTEMPTS = 3, 4
"""Or that many attempts of two jobs: a broken worker must stop before it has used up all of one job's tries."""
FIRST_REST, LONGEST_REST = 10, 600


@dataclass(frozen=True)
class Unfit:
    version: int
    cause: str
    until: float
    loading: bool
    """The model wouldn't load. Only that can fail its whole queue: trouble in an attempt may be one job's doing."""


class Health:
    def __init__(self) -> None:
        self._unfit: dict[str, Unfit] = {}
        self._load_crashes: Counter[str] = Counter()
        self._failed_jobs: list[str] = []
        self._rests = 0
        self._resting_until = 0.0
        self._last_cause = ""

    def unfit(self) -> dict[str, Unfit]:
        return {model: mark for model, mark in list(self._unfit.items()) if mark.until > time.monotonic()}

    def mark_unfit(self, entry: ModelConfig, cause: str, loading: bool = True) -> None:
        self._unfit[entry.name] = Unfit(entry.version, cause, time.monotonic() + UNFIT_SECONDS, loading)

    def loaded(self, entry: ModelConfig) -> None:
        self._load_crashes.pop(entry.name, None)
        self._unfit.pop(entry.name, None)

    def crashed_loading(self, entry: ModelConfig, cause: str) -> None:
        self._load_crashes[entry.name] += 1
        if self._load_crashes[entry.name] >= LOAD_CRASHES:
            self.mark_unfit(entry, f"Loading it keeps crashing; is there enough memory? {cause}")

    def observe(self, job_id: str, entry: ModelConfig, ended: Ended) -> bool:
        """Returns whether the worker now goes to rest. Bad input, and a batch-mate's crash, say nothing of it."""
        if ended.how == "rendered":
            self._failed_jobs.clear()
            self._rests = 0
        elif ended.cause and ended.how == "unfit":
            self.mark_unfit(entry, ended.cause.message, loading=False)
        elif ended.cause and ended.cause.code in ("engine_crashed", "render_failed", "non_finite_output"):
            self._failed_jobs += [] if ended.shared and ended.how == "crashed" else [job_id]
            self._last_cause = ended.cause.message
        jobs = len(set(self._failed_jobs))
        if jobs < FAILING_JOBS and (jobs < 2 or len(self._failed_jobs) < FAILING_ATTEMPTS):
            return False
        self._failed_jobs.clear()
        self._resting_until = time.monotonic() + min(FIRST_REST * 2**self._rests, LONGEST_REST)
        self._rests += 1
        return True

    def resting(self) -> str | None:
        """Why it takes no jobs for now."""
        if time.monotonic() >= self._resting_until:
            return None
        return f"Taking no jobs for a while: several in a row failed here. The last: {self._last_cause}"
