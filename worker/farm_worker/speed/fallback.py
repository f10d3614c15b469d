"""Remembers for which inputs a speed-up failed where the stock path worked, so that others keep it."""

import time
from collections.abc import Callable, Hashable

RETRY_SECONDS = 600
FAILURES_IN_A_ROW = 3
"""After this many, the speed-up itself is likely to be broken, and is tried on no new layout for a while."""
MOST_LAYOUTS = 4096


class Fallback:
    """One job's odd input may be what broke a speed-up, so a failure counts only for its layout, and expires.

    Layouts on which the speed-up has worked keep it, whatever happens to others.
    """

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._noted = False
        self._working: set[Hashable] = set()
        self._failed_at: dict[Hashable, float] = {}
        self._failures_in_a_row = 0
        self._last_failed_at = 0.0

    def allows(self, layout: Hashable) -> bool:
        if layout in self._working:
            return True
        if layout in self._failed_at and is_recent(self._failed_at[layout]):
            return False
        return self._failures_in_a_row < FAILURES_IN_A_ROW or not is_recent(self._last_failed_at)

    def worked(self, layout: Hashable) -> None:
        if layout in self._working:
            return
        if len(self._working) >= MOST_LAYOUTS:
            self._working.clear()
        self._working.add(layout)
        self._failures_in_a_row = 0

    def failed(self, layout: Hashable, explanation: str) -> None:
        """Only the first failure is noted for the operator."""
        self._working.discard(layout)
        self._failed_at = {other: when for other, when in self._failed_at.items() if is_recent(when)}
        self._last_failed_at = time.monotonic()
        self._failed_at[layout] = self._last_failed_at
        self._failures_in_a_row += 1
        if not self._noted:
            self._noted = True
            self._note(explanation)


def is_recent(moment: float) -> bool:
    return time.monotonic() - moment < RETRY_SECONDS
