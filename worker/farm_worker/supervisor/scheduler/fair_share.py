"""How far each account is ahead of the others in this worker's GPU time."""

import itertools


class FairShare:
    """An account that is half a turn ahead of another owes it the GPU, until that one is as far ahead.

    So two accounts with long jobs swap once a turn. A lead stops growing at half a turn: an account
    that had the worker to itself for an hour owes a newcomer no more than that.
    """

    def __init__(self, turn_seconds: float) -> None:
        self.turn_seconds = turn_seconds
        self._most_lead = turn_seconds / 2
        self._leads: dict[int, float] = {}
        self._last_served: dict[int, int] = {}
        self._clock = itertools.count(1)

    def charge(self, account_id: int, seconds: float) -> None:
        """Count GPU time. What would pass the longest lead is taken off the others' leads instead."""
        self._last_served[account_id] = next(self._clock)
        before = self._lead(account_id)
        after = min(before + seconds, max(before, self._most_lead))
        excess = before + seconds - after
        self._leads = {other: lead - excess for other, lead in self._leads.items() if lead > excess}
        self._leads[account_id] = after

    def penalise(self, account_id: int, seconds: float) -> None:
        """Count time that an account cost everyone, as by crashing the engine. It is owed in full."""
        self._leads[account_id] = self._lead(account_id) + seconds

    def owes(self, account_id: int, other_id: int) -> bool:
        return self._lead(account_id) - self._lead(other_id) >= self._most_lead

    def has_had_its_turn(self, account_id: int) -> bool:
        """Whether it would owe the GPU to an account that came now."""
        return self._lead(account_id) >= self._most_lead

    def last_served(self, account_id: int) -> int:
        """A number that is higher for an account that had the GPU more recently."""
        return self._last_served.get(account_id, 0)

    def _lead(self, account_id: int) -> float:
        return self._leads.get(account_id, 0)
