"""Adds up what a job's approximations measure of their own errors."""

from dataclasses import dataclass, field

from farm.spec.job import Approximation


@dataclass
class Mean:
    total: float = 0
    count: int = 0

    def add(self, total: float, count: int = 1) -> None:
        self.total += total
        self.count += count

    @property
    def value(self) -> float | None:
        return round(self.total / self.count, 5) if self.count else None


@dataclass
class AttentionTally:
    """Means over the heads that were checked. One that ran dense has no error, and a density of 1."""

    error: Mean = field(default_factory=Mean)
    density: Mean = field(default_factory=Mean)

    def add(self, other: "AttentionTally") -> None:
        self.error.add(other.error.total, other.error.count)
        self.density.add(other.density.total, other.density.count)


@dataclass
class ApproximationTally:
    attention: AttentionTally = field(default_factory=AttentionTally)
    cache_error: Mean = field(default_factory=Mean)

    def report(self) -> Approximation:
        return Approximation(
            cache_error=self.cache_error.value,
            attention_error=self.attention.error.value,
            attention_density=self.attention.density.value,
        )
