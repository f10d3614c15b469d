"""How far each account is ahead of the others in this worker's GPU time."""

import itertools
from collections.abc import Collection


class FairShare:
    """An account that is half a turn ahead of another owes it the GPU.

    So two accounts with long jobs swap once a turn. Only time that another account waited through
    counts: one that had the worker to itself for an hour owes a newcomer nothing.
    """

    def __init__(self, turn_seconds: float) -> None:
        self.turn_seconds = turn_seconds
        self.queued: Collection[int] = ()
        """The accounts that had jobs for this worker when it last looked at the queue."""
        self._leads: dict[int, float] = {}
        self._last_served: dict[int, int] = {}
        self._clock = itertools.count(1)

    def charge(self, account_id: int, seconds: float, holding: Collection[int] = ()) -> None:
        """Count an account's GPU time. `holding` are the accounts with jobs on this worker that want the GPU."""
        self._last_served[account_id] = next(self._clock)
        longest_lead = max(self.lead(account_id), self.turn_seconds)
        self._leads[account_id] = self.lead(account_id) + seconds
        least_lead = min(map(self.lead, [account_id, *holding, *self.queued]))
        shift = max(least_lead, self.lead(account_id) - longest_lead)
        self._leads = {account: lead - shift for account, lead in self._leads.items() if lead > shift}

    def penalise(self, account_id: int, seconds: float) -> None:
        """Count time that an account cost everyone, as by crashing the engine. It may exceed a turn."""
        self._leads[account_id] = self.lead(account_id) + seconds

    def lead(self, account_id: int) -> float:
        return self._leads.get(account_id, 0)

    def owes(self, account_id: int, other_id: int) -> bool:
        return self.lead(account_id) - self.lead(other_id) >= self.turn_seconds / 2

    def last_served(self, account_id: int) -> int:
        """A number that is higher for an account that had the GPU more recently."""
        return self._last_served.get(account_id, 0)
