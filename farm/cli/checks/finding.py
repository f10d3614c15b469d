"""The result of one check, and what a check learns for those after it."""

from dataclasses import dataclass, field
from typing import Self

from farm.spec.card import NewModel


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool | None
    """None where it could not be tried."""
    detail: str
    remedy: str | None = None

    @classmethod
    def passed(cls, check: str, detail: str) -> Self:
        return cls(check, ok=True, detail=detail)

    @classmethod
    def failed(cls, check: str, detail: str, remedy: str) -> Self:
        return cls(check, ok=False, detail=detail, remedy=remedy)

    @classmethod
    def skipped(cls, check: str, detail: str, remedy: str | None = None) -> Self:
        return cls(check, ok=None, detail=detail, remedy=remedy)


@dataclass
class KnownModels:
    """What the checks of the API and the database learn, for the check of a model."""

    default_model: str | None = None
    names: list[str] = field(default_factory=list)
    registry: dict[str, NewModel] = field(default_factory=dict)
    """With their sources, which only the database tells."""
