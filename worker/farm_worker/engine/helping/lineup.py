"""An arrangement with its helpers: runs calls on the owner's team, and sends others to a second team."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from farm_worker.calls.call import Call
from farm_worker.calls.device import wait_for_stream
from farm_worker.calls.executor import Launched
from farm_worker.engine.helping.arrangement import Arrangement
from farm_worker.engine.helping.remote import RemoteHelper
from farm_worker.engine.helping.team import Team, TeamContext
from farm_worker.speed.recipe import Recipe


class Result(NamedTuple):
    """A call that has run to its end."""

    launched: Launched
    helpers: Sequence[RemoteHelper] = ()
    """Those whose work is in it."""
    was_checked: bool = False
    """It ran unsplit too, so its time says nothing of the arrangement."""


class Lineup:
    """`patience` is how many seconds a helper that is late is waited for."""

    def __init__(self, context: TeamContext, arrangement: Arrangement, helpers: Sequence[RemoteHelper]) -> None:
        """It takes the first helpers, as many as it needs."""
        self.arrangement = arrangement
        self.helpers = helpers[: arrangement.gpus - 1]
        self._context = context
        with_owner = arrangement.team_size - 1
        self._own = Team(context, self.helpers[:with_owner], with_owner=True)
        self._other = Team(context, self.helpers[with_owner:], with_owner=False) if arrangement.halving else None
        self._teams = [self._own, self._other] if self._other else [self._own]

    @property
    def is_formed(self) -> bool:
        return all(team.is_formed for team in self._teams)

    @property
    def has_failed(self) -> bool:
        return any(team.has_failed for team in self._teams)

    @property
    def was_disturbed(self) -> bool:
        return any(team.was_disturbed for team in self._teams)

    def run(self, call: Call, patience: float, *, replayable: bool = False) -> Result:
        """Run a call on the owner's team or, if that can't, on the owner alone."""
        executor = self._context.model.executor
        is_usable = self._own.size > 1 and not self._own.has_failed
        split = executor.plan_split(call, self._own.size) if is_usable else None
        if split and all(helper.wait_until_free(patience) for helper in self._own.helpers):
            if launched := self._own.run(call, split, patience):
                return Result(self._finish(replace(launched, helped=True)), self._own.helpers, split.is_checked)
            self._context.pulse()
        return Result(self._finish(executor.launch(call, replayable=replayable)))

    def send(self, call: Call, recipe: Recipe, patience: float) -> bool:
        """Start a call on the second team, and return whether it can run there."""
        return self._other is not None and self._other.send(call, recipe, patience)

    def collect(self, call: Call, patience: float, *, replayable: bool = False) -> Result:
        """The second team's answer to the call that it was sent. If none comes in time, the call is run here."""
        if self._other and (launched := self._other.collect(patience)):
            return Result(launched, self._other.helpers)
        return self.run(call, patience, replayable=replayable)

    def close(self) -> None:
        for team in self._teams:
            team.close()

    def _finish(self, launched: Launched) -> Launched:
        """Wait for the device, so that the clock tells what a call took."""
        output = launched.output()
        wait_for_stream(self._context.model.device)
        self._context.pulse()
        return replace(launched, output=lambda: output)
