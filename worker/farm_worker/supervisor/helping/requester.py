"""Asks the host's idle workers for help with this worker's jobs, within each job's `gpus`."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from farm.server.jobs import helping
from farm.server.jobs.claim import Claim
from farm.server.services import Services
from farm.spec.errors import Unavailable
from farm_worker.protocol import HelpWanted, LimitHelpers, Start
from farm_worker.supervisor.attempt.attempt import Attempt
from farm_worker.supervisor.engine_client import EngineClient
from farm_worker.supervisor.helping import defaults
from farm_worker.supervisor.helping.board import REPOST_SECONDS, Board, Notice
from farm_worker.supervisor.scheduler.admission import Admission

REVIEW_SECONDS = 1
"""How often a part of a job with a cap looks whether other parts have finished, and left it their GPUs."""


@dataclass(frozen=True)
class Posted:
    name: str
    wish: HelpWanted
    at: float


class HelpRequester:
    def __init__(
        self,
        services: Services,
        worker_id: str,
        engine: EngineClient,
        admission: Admission,
        board: Board,
        socket: Path | None,
    ) -> None:
        self._services = services
        self._worker_id = worker_id
        self._engine = engine
        self._admission = admission
        self._board = board
        self._socket = socket
        self._wishes: dict[str, HelpWanted] = {}
        self._posted: dict[str, Posted] = {}
        self._review_at = 0.0

    def with_limit(self, start: Start) -> Start:
        """Give a job that is about to start its `max_helpers`."""
        for attempt in self._admission.attempts():
            if attempt.attempt_id == start.attempt_id:
                return replace(start, max_helpers=self._limit(attempt.claim, range(attempt.claim.parts)))
        return start

    def on_help_wanted(self, wish: HelpWanted) -> None:
        if wish.wanted or wish.joined:
            self._wishes[wish.attempt_id] = wish
        else:
            self._wishes.pop(wish.attempt_id, None)

    def update(self) -> None:
        """Make the board say what the jobs in the engine want."""
        rendering = {state.id: state.attempt for state in self._admission.in_phase("in_engine")}
        self._wishes = {attempt_id: wish for attempt_id, wish in self._wishes.items() if attempt_id in rendering}
        for attempt_id in self._posted.keys() - self._wishes.keys():
            self._board.withdraw(self._posted.pop(attempt_id).name)
        for attempt_id, wish in self._wishes.items():
            self._post(rendering[attempt_id], wish)
        if time.monotonic() >= self._review_at:
            self._review_at = time.monotonic() + REVIEW_SECONDS
            with suppress(Unavailable):
                self._review_limits(rendering.values())

    def withdraw_all(self) -> None:
        self._wishes.clear()
        while self._posted:
            _, posted = self._posted.popitem()
            self._board.withdraw(posted.name)

    def _post(self, attempt: Attempt, wish: HelpWanted) -> None:
        now = time.monotonic()
        posted = self._posted.get(attempt.attempt_id)
        if posted and posted.wish == wish and now < posted.at + REPOST_SECONDS:
            return
        notice = self._notice(attempt, wish)
        self._posted[attempt.attempt_id] = Posted(notice.name, wish, now)
        try:
            self._board.post(notice)
        except OSError as error:
            self._engine.note_once(f"Idle workers can't be asked to help. Check TMPDIR: {error.strerror or error}")

    def _notice(self, attempt: Attempt, wish: HelpWanted) -> Notice:
        assert self._engine.hello is not None
        assert self._socket is not None  # with none, the engine wants no help
        return Notice(
            worker=self._worker_id,
            lease=attempt.claim.lease,
            attempt_id=attempt.attempt_id,
            socket=self._socket,
            device=self._engine.hello.device,
            model=attempt.claim.model,
            model_version=attempt.model.config.version,
            load_seconds=attempt.model.seconds,
            wanted=wish.wanted,
            joined=wish.joined,
            seconds_left=_seconds_left(attempt, wish.call_seconds),
        )

    def _review_limits(self, rendering: Collection[Attempt]) -> None:
        for attempt in rendering:
            claim = attempt.claim
            if claim.parts > 1 and claim.request.get("gpus"):
                with self._services.db.read() as tx:
                    unfinished = helping.unfinished_parts(tx, claim.lease.job_id)
                self._engine.send(LimitHelpers(attempt.attempt_id, self._limit(claim, unfinished)))

    def _limit(self, claim: Claim, unfinished_parts: Collection[int]) -> int | None:
        by_machine = defaults.most_helpers(self._services.settings, self._engine.gpu_mb)
        gpus = claim.request.get("gpus")
        if gpus is None:
            return by_machine
        by_request = helping.helpers_allowed(gpus, claim.lease.part or 0, unfinished_parts)
        return by_request if by_machine is None else min(by_request, by_machine)


def _seconds_left(attempt: Attempt, call_seconds: float) -> float:
    """Its ETA. Until it has one, as in a long video's first window, the least that its steps can take."""
    if attempt.latest is None:
        return 0
    progress = attempt.latest.progress
    if progress.eta_seconds is not None:
        return progress.eta_seconds
    return call_seconds * max(0, (progress.total_steps or 0) - progress.step)
