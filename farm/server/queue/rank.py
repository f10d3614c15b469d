"""What a job's priority counts for: within its own account always, and against others only by an admin's grant."""

from dataclasses import dataclass

ORDINARY_CEILING = 10
"""An account's `max_priority` as it is made. An admin who raises it grants the right to pass other accounts."""


def tier_of(priority: int, ceiling: int) -> int:
    """A job's priority as other accounts feel it. Any account may put a job behind theirs."""
    return priority if ceiling > ORDINARY_CEILING else min(priority, 0)


@dataclass(frozen=True)
class Rank:
    account_id: int
    priority: int
    ceiling: int
    """The account's `max_priority`."""

    @property
    def tier(self) -> int:
        return tier_of(self.priority, self.ceiling)

    def outranks(self, other: "Rank") -> bool:
        if self.account_id == other.account_id:
            return self.priority > other.priority
        return self.tier > other.tier
