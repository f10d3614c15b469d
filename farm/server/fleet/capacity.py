"""The workers that a model's jobs can count on, and what to tell users when there are none."""

from dataclasses import dataclass

from farm.server.fleet.workers import LIVE, TAKING

_TAKES = f"{TAKING} AND NOT w.declined ? m.name AND NOT w.unfit ? m.name"
CAPACITY = f"""
SELECT m.name AS model, m.paused, s.* FROM models m, LATERAL (
    SELECT count(*) AS live, count(*) FILTER (WHERE NOT w.declined ? m.name) AS willing,
           count(*) FILTER (WHERE {_TAKES}) AS workers, max(gpu_memory_mb) FILTER (WHERE {_TAKES}) AS most_mb,
           min(busy_seconds) FILTER (WHERE {_TAKES}) AS free_in,
           count(*) FILTER (WHERE state = 'loading' AND w.model = m.name) AS loading,
           count(*) FILTER (WHERE w.jobs <> '[]' AND w.model = m.name) AS busy,
           min(w.declined->>m.name) AS declined, min(w.unfit->>m.name) AS unfit
    FROM workers w WHERE {LIVE}) s"""


@dataclass(frozen=True)
class Capacity:
    model: str
    paused: bool
    live: int
    willing: int
    workers: int
    most_mb: int | None
    free_in: float | None
    loading: int
    busy: int
    declined: str | None
    unfit: str | None

    def obstacle(self, needs_mb: int = 0) -> str | None:
        if self.paused:
            return f"An admin has paused {self.model}."
        if not self.live:
            return "No worker is running."
        if not self.willing:
            return f"No worker takes {self.model}. {self.declined}"
        if not self.workers:
            return f"No worker can take {self.model} now. {self.unfit or 'They are drained, asleep or resting.'}"
        if needs_mb > (self.most_mb or 0):
            return f"It needs a GPU{f' of {needs_mb:,} MB or more' * (needs_mb > 1)}, and no worker has one."
        return None
