"""Keeps a job's lineup the best that its helpers allow, as they come, go and fall behind."""

from collections.abc import Hashable, Sequence

from farm_worker.engine.helping.arrangement import Arrangement, Gains
from farm_worker.engine.helping.lineup import Lineup
from farm_worker.engine.helping.remote import RemoteHelper
from farm_worker.engine.helping.team import TeamContext

LATE_CALLS = 1.5
"""A helper that has owed an answer for this many times the owner's patience has no place in a team."""
CATCH_UP = 0.1
"""Of that patience. A team's helpers report just after the owner has finished the same call."""


class Planner:
    """A helper is in one group at a time, since two of NCCL's at work in one process can deadlock."""

    def __init__(self, context: TeamContext) -> None:
        self._context = context
        self._teamed: Lineup | None = None
        """The one whose teams are formed or forming. Teams of one need no forming, and aren't kept."""
        self._has_worked = False

    def choose(
        self,
        helpers: Sequence[RemoteHelper],
        kind: Hashable,
        candidates: Sequence[Arrangement],
        gains: Gains,
        patience: float,
    ) -> Lineup:
        """The best that can take a call of that kind now. Groups begin to form for a better one."""
        self._disband_if_failed(gains)
        present = [helper for helper in helpers if not helper.is_late(LATE_CALLS * patience)]
        if self._has_worked:  # teams at work are not broken up for a helper that is still warming up
            members = self._teamed.helpers if self._teamed else ()
            present = [helper for helper in present if kind in helper.passed or helper in members]
        self._aim_for(gains.best(candidates, len(present)), present, gains)

        teamed = self._teamed
        if teamed and teamed.is_formed and not teamed.has_failed and _are_ready(teamed.helpers, kind, patience):
            self._has_worked = True
            return teamed
        ready = [helper for helper in helpers if helper.is_free and kind in helper.passed]
        without_teams = [arrangement for arrangement in candidates if arrangement.team_size == 1]
        return Lineup(self._context, gains.best(without_teams, len(ready)), ready)

    def disband(self) -> None:
        if self._teamed:
            self._teamed.close()
        self._teamed = None
        self._has_worked = False

    def _disband_if_failed(self, gains: Gains) -> None:
        teamed = self._teamed
        if teamed and teamed.has_failed:
            if not teamed.was_disturbed:
                gains.observe_failure(teamed.arrangement)
            self.disband()

    def _aim_for(self, arrangement: Arrangement, present: Sequence[RemoteHelper], gains: Gains) -> None:
        teamed = self._teamed
        if teamed and teamed.arrangement == arrangement and set(teamed.helpers) <= set(present):
            return
        self.disband()
        if arrangement.team_size == 1:
            return
        try:
            self._teamed = Lineup(self._context, arrangement, present)
        except OSError:  # the disk has no room for a group's folder
            gains.observe_failure(arrangement)


def _are_ready(helpers: Sequence[RemoteHelper], kind: Hashable, patience: float) -> bool:
    return all(kind in helper.passed and helper.wait_until_free(CATCH_UP * patience) for helper in helpers)
