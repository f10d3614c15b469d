"""The jobs that a worker holds off the GPU, and when they are too many for it to take more."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from farm_worker.supervisor.scheduler.attempt_state import AttemptState

MOST_SLOW = 4
"""With more of an account's jobs than this slow to fetch their inputs, the worker takes no more from it."""
MOST_SLOW_IN_ALL = 32
MOST_PUBLISHING = 8
"""Of one account. All accounts together may have twice as many."""
PUBLISHING_BATCHES = 4
"""A whole batch may end at once, and that must not hold up the next. So this many may always be publishing."""


@dataclass(frozen=True)
class Backlog:
    slow_to_fetch: Sequence[AttemptState]
    publishing: Sequence[AttemptState]

    @property
    def is_full(self) -> bool:
        """Whether the worker should take no job at all."""
        return len(self.publishing) >= 2 * self._most_publishing or len(self.slow_to_fetch) > MOST_SLOW_IN_ALL

    @property
    def stalled_accounts(self) -> set[int]:
        """Those of which the worker should take no more jobs."""
        fetching = Counter(state.rank.account_id for state in self.slow_to_fetch)
        publishing = Counter(state.rank.account_id for state in self.publishing)
        slow_inputs = {account for account, count in fetching.items() if count > MOST_SLOW}
        slow_outputs = {account for account, count in publishing.items() if count >= self._most_publishing}
        return slow_inputs | slow_outputs

    @property
    def _most_publishing(self) -> int:
        largest_batch = max((state.batch_size for state in self.publishing), default=1)
        return max(MOST_PUBLISHING, PUBLISHING_BATCHES * largest_batch)
