"""Runs one job's calls, and shares them with whichever helpers it has at that call."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

from farm_worker.calls import stacking
from farm_worker.calls.call import Call, Position
from farm_worker.calls.device import wait_for_stream
from farm_worker.calls.executor import Launched
from farm_worker.calls.task import Task
from farm_worker.engine.helping.arrangement import ALONE, Arrangement, Gains, Halving, arrangements
from farm_worker.engine.helping.messages import Compute, pack, unpack
from farm_worker.engine.helping.prediction import Predictor, Snapshot
from farm_worker.engine.helping.remote import RemoteHelper, Reply
from farm_worker.engine.helping.roster import Roster
from farm_worker.engine.helping.trials import Trials
from farm_worker.engine.loaded_model import LoadedModel
from farm_worker.sharing import Sharing
from farm_worker.speed.recipe import Recipe

LEAST_WAIT = 0.25
"""A late helper is waited for as long as the call would take here, or this long if that is more."""
TRIAL_WAIT = 0.25
"""Of a call. A trial ends at about the same time as the owner's own call, and is needed for the next."""
SILENT_SECONDS = 10
SILENT_CALLS = 4
"""A helper that has owed an answer for longer than both makes room for another."""


class _Guess(NamedTuple):
    """A predicted call that a helper is computing."""

    call: Snapshot
    size: Hashable
    arrangement: Arrangement
    helper: RemoteHelper
    reply: Reply
    first_seconds: float
    """What the call before it took the owner."""


class SharingExecutor:
    """Whatever a helper fails to deliver in time, this engine computes itself."""

    def __init__(
        self,
        task: Task[Recipe],
        model: LoadedModel,
        roster: Roster,
        split_seconds: float,
        pulse: Callable[[], None],
    ) -> None:
        self.roster = roster
        self.task = task
        self._model = model
        self._local = model.executor
        self._split_seconds = split_seconds
        self._pulse = pulse
        self._max_helpers: int | None = None
        self._wanted_by_size: dict[Hashable, int] = {}
        self._gains: dict[Hashable, Gains] = defaultdict(lambda: Gains(must_gain=split_seconds > 0))
        self._predictor = Predictor()
        self._trials = Trials(roster, task.recipe)
        self._guess: _Guess | None = None
        self._position: Position | None = None
        self._call_seconds = 0.0
        """What a call like the present one takes this GPU alone."""

    def prepare(self, recipe: Recipe) -> None:
        self._local.prepare(recipe)

    def limit(self, max_helpers: int | None) -> None:
        """A higher limit takes effect at the next call."""
        self._max_helpers = max_helpers
        if max_helpers is not None and max_helpers < self.roster.wanted:
            self._wanted_by_size.clear()
            self.roster.want(max_helpers, self._call_seconds)

    def release_helpers(self) -> None:
        """Its next call asks for them again."""
        self._wanted_by_size.clear()
        self._guess = None
        self.task.help.helpers = ()
        self.roster.want(0)

    def close(self) -> None:
        """The job's last report still names the helpers of its last step."""
        self.roster.want(0, lasting=True)
        self.task.executor = None  # so that the calls that it holds are freed at once

    def launch(self, call: Call, *, replayable: bool) -> Launched:
        timed = self._model.loop.sizer.call_seconds(self.task.workload_of(call))
        is_short = timed is not None and timed < self._split_seconds
        if is_short and not self.roster.wanted:
            return self._local.launch(call, replayable=replayable)
        if is_short or not (call.tensors and call.is_plain):
            self._want(call, 0)
            return self._local.launch(call, replayable=replayable)

        self._call_seconds = timed or 0.0
        self._follow(call)
        if guess := self._take_guess_at(call):
            return self._collect(guess, call, replayable=replayable)
        halving = self._halving_of(call)
        candidates = arrangements(halving, team_sizes=())
        if timed or not self._split_seconds:
            self._ask_for_helpers(call, candidates)
        recipe = self._local.settled_recipe(call) if self.roster.helpers else None
        if recipe is None:
            return self._local.launch(call, replayable=replayable)
        # A helper runs what was settled here, and verifies nothing itself.
        recipe = replace(recipe, verifies=False)
        return self._share(call, recipe, halving, candidates if timed else [], replayable=replayable)

    def _follow(self, call: Call) -> None:
        self._predictor.observe(call)
        if call.position != self._position:
            self._position = call.position
            self.task.help.helpers = ()
        for helper in self.roster.helpers:
            if helper.silent_seconds > max(SILENT_SECONDS, SILENT_CALLS * self._call_seconds):
                self.roster.dismiss(helper, "It didn't answer in time.")

    def _halving_of(self, call: Call) -> Halving | None:
        """Halves round differently from the whole, as a batch does. So only a job that may be stacked is halved."""
        calls_a_step = self._predictor.calls_a_step()
        if calls_a_step is not None and calls_a_step > 1:
            return "calls"
        if self.task.recipe.sharing is Sharing.STACKS_CALLS and stacking.halve(call):
            return "rows"
        return "calls" if calls_a_step is None else None

    def _ask_for_helpers(self, call: Call, candidates: list[Arrangement]) -> None:
        best = self._gains[call.size].best(candidates, self._max_helpers)
        measured_slower = best == ALONE and bool(candidates) and self._max_helpers != 0
        self._want(call, best.gpus - 1, lasting=measured_slower)

    def _want(self, call: Call, count: int, *, lasting: bool = False) -> None:
        """Helpers stay through calls of other sizes, such as a small second denoiser's."""
        self._wanted_by_size[call.size] = count
        self.roster.want(max(self._wanted_by_size.values()), self._call_seconds, lasting=lasting)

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
        self._trials.judge()
        on_trial = {helper: helper.ask(Compute(recipe, pack(sample))) for helper in self._trials.due(kind)}

        ready = [helper for helper in self.roster.helpers if helper.is_free and kind in helper.passed]
        arrangement = self._gains[call.size].best(candidates, len(ready))
        if arrangement == ALONE:
            launched = self._run_here(call, replayable=replayable)
        elif halves:
            launched = self._share_rows(call, halves, recipe, arrangement, ready[0])
        else:
            launched = self._share_calls(call, recipe, arrangement, ready[0], replayable=replayable)

        if on_trial:
            output = launched.output()
            self._trials.expect(kind, on_trial, stacking.split(output, halves)[1] if halves else output)
            if arrangement == ALONE:
                self._trials.wait(TRIAL_WAIT * self._patience, self._pulse)
        return launched

    def _share_calls(
        self,
        call: Call,
        recipe: Recipe,
        arrangement: Arrangement,
        helper: RemoteHelper,
        *,
        replayable: bool,
    ) -> Launched:
        started = time.monotonic()
        predicted = self._predictor.predict_next()
        if predicted is None:
            return self._run_here(call, replayable=replayable)
        reply = helper.ask(Compute(recipe, pack(predicted)))
        snapshot = Snapshot(predicted)
        launched = self._run_here(call, replayable=replayable)
        self._guess = _Guess(snapshot, call.size, arrangement, helper, reply, time.monotonic() - started)
        return launched

    def _take_guess_at(self, call: Call) -> _Guess | None:
        guess = self._guess
        self._guess = None
        if guess is None or guess.call.equals(call):
            return guess
        self._gains[guess.size].observe(guess.arrangement, 1)
        return None

    def _collect(self, guess: _Guess, call: Call, *, replayable: bool) -> Launched:
        started = time.monotonic()
        launched = self._answer_of(guess.helper, guess.reply) or self._run_here(call, replayable=replayable)
        seconds = guess.first_seconds + time.monotonic() - started
        self._account(call, guess.arrangement, guess.helper, guess.reply, seconds, calls=2)
        return launched

    def _share_rows(
        self,
        call: Call,
        halves: tuple[Call, Call],
        recipe: Recipe,
        arrangement: Arrangement,
        helper: RemoteHelper,
    ) -> Launched:
        started = time.monotonic()
        reply = helper.ask(Compute(recipe, pack(halves[1])))
        first = self._run_here(halves[0], replayable=False)
        second = self._answer_of(helper, reply) or self._run_here(halves[1], replayable=False)
        output = stacking.join_halves(first.output(), second.output(), call)
        if first.attention and second.attention:
            first.attention.add(second.attention)
        self._account(call, arrangement, helper, reply, time.monotonic() - started, calls=1)
        return replace(first, output=lambda: output, helped=True)

    def _run_here(self, call: Call, *, replayable: bool) -> Launched:
        """Run a call to its end, so that the clock tells what it took."""
        launched = self._local.launch(call, replayable=replayable)
        output = launched.output()
        wait_for_stream(self._model.device)
        self._pulse()
        return replace(launched, output=lambda: output)

    def _answer_of(self, helper: RemoteHelper, reply: Reply) -> Launched | None:
        done = reply.wait(self._patience, self._pulse)
        if done is None or done.output is None:
            return None
        output = unpack(done.output)
        self._count([helper])
        return Launched(lambda: output, done.compiled, done.attention, helped=True)

    def _count(self, helpers: Iterable[RemoteHelper]) -> None:
        tally = self.task.help
        tally.helpers = tuple(sorted({*tally.helpers, *(helper.worker for helper in helpers)}))
        tally.max_gpus = max(tally.max_gpus, tally.gpus)

    def _account(
        self,
        call: Call,
        arrangement: Arrangement,
        helper: RemoteHelper,
        reply: Reply,
        seconds: float,
        calls: int,
    ) -> None:
        """A helper that left, or had to compile, says nothing about the arrangement."""
        alone = calls * self._call_seconds
        self.task.help.saved_seconds += alone - seconds
        if not (helper.is_gone or reply.is_compiling):
            self._gains[call.size].observe(arrangement, alone / seconds)

    @property
    def _patience(self) -> float:
        return max(LEAST_WAIT, self._call_seconds)
