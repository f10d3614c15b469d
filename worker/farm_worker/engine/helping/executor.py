"""Runs one job's calls, and shares them with whichever helpers it has at that call."""

import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from farm_worker.calls import stacking
from farm_worker.calls.call import Call, Position
from farm_worker.calls.executor import Launched
from farm_worker.calls.task import Task
from farm_worker.engine.helping.arrangement import (
    ALONE,
    TEAM_SIZES,
    Arrangement,
    CompileBudget,
    Gains,
    Halving,
    arrangements,
)
from farm_worker.engine.helping.lineup import Lineup, Result
from farm_worker.engine.helping.messages import Compute, pack
from farm_worker.engine.helping.planner import Planner
from farm_worker.engine.helping.pool import HelperPool
from farm_worker.engine.helping.prediction import CallCopy, Predictor
from farm_worker.engine.helping.team import TeamContext
from farm_worker.engine.helping.warm_ups import WarmUps
from farm_worker.sharing import Sharing
from farm_worker.speed.recipe import Recipe

LEAST_WAIT = 0.5
"""A late helper is waited for as long as the call would take here, or this long if that is more."""
WARM_UP_WAIT = 0.25
"""Of that wait. A warm-up ends at about the same time as the owner's own call, and is needed for the next."""
SILENT_SECONDS = 10
SILENT_CALLS = 4
"""A helper that has owed an answer for longer than both makes room for another."""


class _Guess(NamedTuple):
    """A predicted call that the second team is computing."""

    call: CallCopy
    size: Hashable
    lineup: Lineup
    first: Result
    """Of the call before it."""
    first_seconds: float


class HelpedExecutor:
    """Whatever a helper fails to deliver in time, this engine computes itself."""

    def __init__(
        self,
        task: Task[Recipe],
        context: TeamContext,
        pool: HelperPool,
        budget: CompileBudget,
        split_seconds: float,
    ) -> None:
        self.pool = pool
        self.task = task
        self._context = context
        self._local = context.model.executor
        self._budget = budget
        self._split_seconds = split_seconds
        self._max_helpers: int | None = None
        self._wanted_by_size: dict[Hashable, int] = {}
        self._gains: dict[Hashable, Gains] = defaultdict(lambda: Gains(must_gain=split_seconds > 0))
        self._predictor = Predictor()
        self._warm_ups = WarmUps(pool, task.recipe)
        self._planner = Planner(context)
        self._guess: _Guess | None = None
        self._position: Position | None = None
        self._call_seconds = 0.0
        """What a call like the present one takes this GPU alone."""

    def prepare(self, recipe: Recipe) -> None:
        self._local.prepare(recipe)

    def limit(self, max_helpers: int | None) -> None:
        """Set how many helpers the job may have. A higher limit takes effect at the next call."""
        self._max_helpers = max_helpers
        if max_helpers is not None and max_helpers < self.pool.wanted:
            self._wanted_by_size.clear()
            self.pool.want(max_helpers, self._call_seconds)

    def release_helpers(self) -> None:
        """Send the helpers away. The job's next call asks for them again."""
        self._wanted_by_size.clear()
        self._guess = None
        self.task.help.helpers = ()
        self._planner.disband()
        self.pool.want(0)

    def close(self) -> None:
        """Send the helpers away for good. The job's last report still names those of its last step."""
        self._planner.disband()
        self.pool.want(0, lasting=True)
        self.task.executor = None  # so that the calls that it holds are freed at once

    def launch(self, call: Call, *, replayable: bool) -> Launched:
        timed = self._context.model.loop.sizer.call_seconds(self.task.workload_of(call))
        is_short = timed is not None and timed < self._split_seconds
        if is_short and not self.pool.wanted:
            return self._local.launch(call, replayable=replayable)
        if is_short or not (call.tensors and call.is_plain):
            self._want(call, 0)
            return self._local.launch(call, replayable=replayable)

        self._call_seconds = timed or 0.0
        self._follow(call)
        is_altered = bool(self.pool.helpers or self._guess) and self._is_denoiser_altered(call)
        if guess := self._take_guess_at(call, is_altered=is_altered):
            return self._collect(guess, call, replayable=replayable)
        halving = self._halving_of(call)
        candidates = self._candidates_for(call, halving)
        if timed or not self._split_seconds:
            self._ask_for_helpers(call, candidates)
        if not self.pool.helpers:
            self._planner.disband()
            return self._local.launch(call, replayable=replayable)
        recipe = self._local.settled_recipe(call)
        if recipe is None or is_altered:
            return self._local.launch(call, replayable=replayable)
        # A helper runs what was settled here, and verifies nothing itself.
        recipe = replace(recipe, verifies=False)
        return self._share(call, recipe, halving, candidates, replayable=replayable)

    def _follow(self, call: Call) -> None:
        self._predictor.observe(call)
        self._budget.count(self._call_seconds)
        if call.position != self._position:
            self._position = call.position
            self.task.help.helpers = ()
        for helper in self.pool.helpers:
            if helper.silent_seconds > max(SILENT_SECONDS, SILENT_CALLS * self._call_seconds):
                self.pool.dismiss(helper, "It didn't answer in time.")

    def _is_denoiser_altered(self, call: Call) -> bool:
        return self._context.model.alterations[call.denoiser.name].exist()

    def _halving_of(self, call: Call) -> Halving | None:
        """What two teams could divide between them.

        Halves round differently from the whole, as a batch does. So only a job that may be stacked is halved by rows.
        """
        calls_a_step = self._predictor.calls_a_step()
        if calls_a_step is not None and calls_a_step > 1:
            return "calls"
        if self.task.recipe.sharing is Sharing.STACKS_CALLS and stacking.halve(call):
            return "rows"
        return "calls" if calls_a_step is None else None

    def _candidates_for(self, call: Call, halving: Halving | None) -> list[Arrangement]:
        possible = arrangements(halving, [size for size in TEAM_SIZES if self._local.can_split(call, size)])
        calls_left = (call.position.steps - call.position.step) * (self._predictor.calls_a_step() or 1)
        must_repay_compiling = self.task.recipe.compiled and self._split_seconds > 0
        if must_repay_compiling and not self._budget.allows(calls_left * self._call_seconds):
            return [arrangement for arrangement in possible if not arrangement.divides_a_call]
        return possible

    def _ask_for_helpers(self, call: Call, candidates: list[Arrangement]) -> None:
        best = self._gains[call.size].best(candidates, self._max_helpers)
        measured_slower = best == ALONE and bool(candidates) and self._max_helpers != 0
        self._want(call, best.gpus - 1, lasting=measured_slower)

    def _want(self, call: Call, count: int, *, lasting: bool = False) -> None:
        """Ask for helpers for calls of this size. They stay through others, such as a small second denoiser's."""
        self._wanted_by_size[call.size] = count
        self.pool.want(max(self._wanted_by_size.values()), self._call_seconds, lasting=lasting)

    def _share(
        self,
        call: Call,
        recipe: Recipe,
        halving: Halving | None,
        candidates: list[Arrangement],
        *,
        replayable: bool,
    ) -> Launched:
        halves = stacking.halve(call) if halving == "rows" else None
        sample = halves[1] if halves else call
        kind = (recipe, sample.size)
        self._warm_ups.judge()
        warming_up = {helper: helper.ask(Compute(recipe, pack(sample))) for helper in self._warm_ups.due(kind)}

        gains = self._gains[call.size]
        lineup = self._planner.choose(self.pool.helpers, kind, candidates, gains, self._patience)
        is_alone = lineup.arrangement == ALONE or not self._call_seconds  # a gain is measured against that time
        if is_alone:
            launched = Lineup(self._context, ALONE, []).run(call, self._patience, replayable=replayable).launched
        elif lineup.arrangement.halving == "calls":
            launched = self._share_calls(call, recipe, lineup, replayable=replayable)
        elif lineup.arrangement.halving == "rows" and halves:
            launched = self._share_rows(call, halves, recipe, lineup)
        else:
            launched = self._share_tokens(call, lineup)

        if warming_up:
            output = launched.output()
            self._warm_ups.expect(kind, warming_up, stacking.split(output, halves)[1] if halves else output)
            if is_alone:
                self._warm_ups.wait(WARM_UP_WAIT * self._patience, self._context.pulse)
        return launched

    def _share_calls(self, call: Call, recipe: Recipe, lineup: Lineup, *, replayable: bool) -> Launched:
        started = time.monotonic()
        predicted = self._predictor.predict_next()
        if predicted is None or not lineup.send(predicted, recipe, self._patience):
            result = lineup.run(call, self._patience, replayable=replayable)
            self._account([result], time.monotonic() - started, calls=1)
            return result.launched
        copy = CallCopy(predicted)
        first = lineup.run(call, self._patience, replayable=replayable)
        self._guess = _Guess(copy, call.size, lineup, first, time.monotonic() - started)
        return first.launched

    def _take_guess_at(self, call: Call, *, is_altered: bool) -> _Guess | None:
        """The open guess, if it was right about this call. A wrong one counts against its arrangement."""
        guess = self._guess
        self._guess = None
        if guess is None or (guess.call.equals(call) and not is_altered):
            return guess
        self._account([guess.first], guess.first_seconds, calls=1)
        self._measure(guess.size, guess.lineup, [guess.first], self._call_seconds / guess.first_seconds)
        return None

    def _collect(self, guess: _Guess, call: Call, *, replayable: bool) -> Launched:
        started = time.monotonic()
        second = guess.lineup.collect(call, self._patience, replayable=replayable)
        results = [guess.first, second]
        gain = self._account(results, guess.first_seconds + time.monotonic() - started, calls=2)
        self._measure(call.size, guess.lineup, results, gain)
        return second.launched

    def _share_rows(self, call: Call, halves: tuple[Call, Call], recipe: Recipe, lineup: Lineup) -> Launched:
        started = time.monotonic()
        run_second = lineup.collect if lineup.send(halves[1], recipe, self._patience) else lineup.run
        results = [lineup.run(halves[0], self._patience), run_second(halves[1], self._patience)]
        first, second = (result.launched for result in results)
        output = stacking.join_halves(first.output(), second.output(), call)
        if first.attention and second.attention:
            first.attention.add(second.attention)
        gain = self._account(results, time.monotonic() - started, calls=1)
        self._measure(call.size, lineup, results, gain)
        return replace(first, output=lambda: output, helped=True)

    def _share_tokens(self, call: Call, lineup: Lineup) -> Launched:
        started = time.monotonic()
        result = lineup.run(call, self._patience)
        gain = self._account([result], time.monotonic() - started, calls=1)
        self._measure(call.size, lineup, [result], gain)
        return result.launched

    def _account(self, results: list[Result], seconds: float, calls: int) -> float:
        """Tally the work on that many calls. Returns how many times as fast it was as this GPU alone."""
        alone = calls * self._call_seconds
        workers = [helper.worker for result in results for helper in result.helpers]
        self.task.help.add(workers, saved_seconds=alone - seconds)
        return alone / seconds

    def _measure(self, size: Hashable, lineup: Lineup, results: list[Result], gain: float) -> None:
        """Record an arrangement's gain, if the round was a fair test. A failure counts when its lineup is disbanded."""
        if not (lineup.has_failed or lineup.was_disturbed or any(result.was_checked for result in results)):
            self._gains[size].observe(lineup.arrangement, gain)

    @property
    def _patience(self) -> float:
        return max(LEAST_WAIT, self._call_seconds)
