"""The workers that a model's jobs can count on, and what to tell users when there are none."""

from typing import NamedTuple

from farm.server.fleet.workers import LIVE, TAKING

_WILLING = "NOT w.declined ? m.name"
_TAKES = f"{TAKING} AND {_WILLING} AND NOT w.unfit ? m.name"
_OTHERS = f"{_TAKES} AND turn_account <> %(account)s"
CAPACITY = f"""
SELECT m.name AS model, m.paused, s.* FROM models m, LATERAL (
    SELECT count(*) AS live,
           count(*) FILTER (WHERE {_WILLING}) AS willing,
           count(*) FILTER (WHERE {_TAKES}) AS workers,
           max(gpu_memory_mb) FILTER (WHERE {_TAKES}) AS most_mb,
           min(busy_seconds) FILTER (WHERE {_TAKES}) AS free_in,
           count(*) FILTER (WHERE state = 'loading' AND w.model = m.name) AS loading,
           count(*) FILTER (WHERE w.jobs <> '[]' AND w.model = m.name) AS busy,
           min(w.declined->>m.name) AS declined,
           min(w.unfit->>m.name) AS unfit,
           min(w.notes->>-1) FILTER (WHERE state = 'failing' AND {_WILLING}) AS failing,
           min(turn_tier) FILTER (WHERE {_OTHERS}) AS lowest_other_tier,
           max(turn_seconds) AS turn_seconds
    FROM workers w WHERE {LIVE}) s"""
"""`account` is the account that asks, or NULL."""


class Capacity(NamedTuple):
    """The live workers, as one model's jobs see them."""

    model: str
    paused: bool
    live: int
    willing: int
    """Those that don't decline the model."""
    workers: int
    """Those that would take one of its jobs now."""
    most_mb: int | None
    free_in: float | None
    loading: int
    busy: int
    declined: str | None
    """One worker's reason, as are `unfit` and `failing`."""
    unfit: str | None
    failing: str | None
    lowest_other_tier: int | None
    """Of the other accounts' jobs that have those workers' GPUs."""
    turn_seconds: float | None

    def obstacle(self, needs_mb: int = 0) -> str | None:
        """Why the model's jobs can't start. A `needs_mb` of 1 stands for any GPU."""
        if self.paused:
            return f"An admin has paused {self.model}."
        if not self.live:
            return "No worker is running."
        if not self.willing:
            return f"No worker takes {self.model}. {self.declined}"
        if not self.workers:
            reason = self.unfit or self.failing or "They are drained or asleep."
            return f"No worker can take {self.model} now. {reason}"
        if needs_mb > (self.most_mb or 0):
            gpu = f"a GPU of {needs_mb:,} MB or more" if needs_mb > 1 else "a GPU"
            return f"It needs {gpu}, and no worker has one."
        return None
