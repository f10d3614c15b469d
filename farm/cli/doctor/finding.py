"""The result of one check, and what a check learns for those after it."""

from dataclasses import dataclass, field

from farm.spec.card import NewModel


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool | None
    """None where it could not be tried."""
    detail: str
    remedy: str | None = None


@dataclass
class Seen:
    default_model: str | None = None
    names: list[str] = field(default_factory=list)
    registry: dict[str, NewModel] = field(default_factory=dict)
    """Only the database tells sources."""
