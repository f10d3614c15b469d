"""The worker's attempts and their way through the engine: who may enter, who is paused, and whose time it is."""

import time
from collections import Counter
from dataclasses import replace

import structlog

from farm.spec.job import Failure
from farm_worker.protocol import Ended, JobReport, Start, Stepped, Stop
from farm_worker.supervisor.attempt.attempt import Attempt
from farm_worker.supervisor.dispatch import Work
from farm_worker.supervisor.engine_slot import EngineSlot
from farm_worker.supervisor.seat import Seat, foremost, room

FETCH_SECONDS = 3
"""A job that is still fetching its inputs after this long gives up its place, and waits for one when it has them."""
MOST_SLOW, MOST_SLOW_IN_ALL = 4, 32
"""Past that many such jobs, the worker takes no more from their account, or from any."""
PAUSE_SECONDS = 10
"""A job that has been paused this long is handed back, for any worker to resume."""
MOST_PUBLISHING = 8
KNOWN_SHAPES = 1000
log = structlog.get_logger()


class Floor:
    def __init__(self, engine: EngineSlot) -> None:
        self._engine = engine
        self.seats: dict[str, Seat] = {}
        self._company: dict[tuple[str, str], int] = {}
        self._metered_at = self._turned_at = time.monotonic()
        self._kind: tuple[str, str] | None = None

    def those(self, *states: str) -> list[Seat]:
        return [seat for seat in list(self.seats.values()) if seat.state in states]

    def attempts(self) -> list[Attempt]:
        return [seat.attempt for seat in list(self.seats.values()) if not seat.closed]

    def decoding(self) -> list[Seat]:
        return [seat for seat in self.those("inside") if seat.decoding]

    def renders(self, model: str) -> bool:
        return any(seat.attempt.claim.model == model for seat in self.those("inside"))

    def add(self, attempt: Attempt) -> None:
        kind = attempt.claim.model, attempt.claim.shape
        if kind != self._kind or not self.work():
            self._kind, self._turned_at = kind, time.monotonic()
        self.seats[attempt.attempt_id] = Seat(attempt, self._company.get(kind, 1))

    def on_request(self, request: Start | Stop) -> None:
        """From an attempt."""
        if (seat := self.seats.get(request.attempt_id)) is None:
            return
        if isinstance(request, Start):
            if seat.state == "fetching":
                seat.state, seat.start = "ready", request
        elif seat.state == "inside":
            seat.stopping = True
            self._engine.process.send(request)
        elif seat.state != "out":
            self._turn_away(seat)

    def on_report(self, report: JobReport) -> None:
        if (seat := self.seats.get(report.attempt_id)) is None:
            return
        if isinstance(report, Stepped):
            self._meter()
            seat.decoding = report.progress.step == report.progress.total_steps
            if report.batch_size:
                seat.batch_size = self._company[seat.kind] = report.batch_size
            if len(self._company) > KNOWN_SHAPES:
                del self._company[next(iter(self._company))]
            report = replace(
                report, metrics=report.metrics.model_copy(update={"gpu_seconds": round(seat.gpu_seconds, 4)})
            )
        seat.attempt.deliver(report)

    def on_left(self, attempt_id: str) -> None:
        self._meter()
        if seat := self.seats.get(attempt_id):
            seat.state = "out"
            self._forget_if_over(seat)

    def on_close(self, attempt_id: str) -> Attempt:
        """One that lost its lease keeps its place until the engine says that it has left."""
        (seat := self.seats[attempt_id]).closed = True
        self._forget_if_over(seat)
        return seat.attempt

    def on_death(self, cause: str) -> None:
        """Only the jobs that were on the GPU can be to blame. One that had already ended ignores this."""
        suspects, crash = self.those("inside"), Failure(code="engine_crashed", message=cause)
        for attempt_id, seat in list(self.seats.items()):
            seat.attempt.stop()
            seat.attempt.deliver(
                Ended(attempt_id, "crashed", crash, len(suspects) > 1)
                if seat in suspects
                else Ended(attempt_id, "stopped")
            )
            seat.state = "out"
            self._forget_if_over(seat)

    def tend(self) -> None:
        """Let a load and jobs in if they may go, and hand back those that have been paused for long."""
        self._meter()
        if (loading := self._engine.loading) and loading.fetched:
            replacing = not loading.parked and self.renders(loading.entry.name)
            brief = self._engine.cost(loading.entry) < PAUSE_SECONDS
            # A model that has a job can't be dropped to make room, so even a decode is waited for.
            if not replacing and not self.decoding() and self._make_way(loading.priority, True, brief):
                self._engine.send_load()
        for seat in sorted(self.those("ready"), key=lambda seat: -seat.priority):
            if self._engine.mid_load:
                break
            if not self._engine.holds(seat.attempt.model.entry):
                self._turn_away(seat)
            elif seat.start and (self._can_join(seat) or self._make_way(seat.priority, seat.shares, True)):
                seat.state, seat.since = "inside", time.monotonic()
                self._engine.start(seat.start)
                log.info("attempt_started", job=seat.attempt.claim.lease.job_id, model=seat.attempt.claim.model)
        for seat in self.those("inside"):
            if seat.resumes and time.monotonic() - seat.since > PAUSE_SECONDS:
                seat.hand_back()

    def _make_way(self, priority: int, shares: bool, brief: bool) -> bool:
        """Whether work of that priority may enter. Lesser jobs are paused in place, or else handed back.

        The engine can't hand a job back in the middle of a load, so a long one is not `brief`.
        """
        in_the_way = [
            seat
            for seat in self.those("inside")
            if not (
                shares and seat.shares and (seat.decoding or (seat.priority < priority and (brief or not seat.resumes)))
            )
        ]
        for seat in in_the_way:
            if seat.priority < priority and seat.resumes:
                seat.hand_back()
        return not in_the_way

    def work(self) -> Work | None:
        """Paused jobs count too, since they go on when the others end."""
        now, slow = time.monotonic(), self._slow()
        placed = [seat for seat in self.those("fetching", "ready", "inside") if not (seat.decoding or seat in slow)]
        if not (seats := foremost(placed)):
            return None
        yields = all(seat.shares or seat.resumes for seat in placed)
        return Work(*seats[0].kind, seats[0].priority, len(seats), room(seats), now - self._turned_at, yields)

    def is_swamped(self) -> bool:
        """With jobs that are off the GPU. A stack's worth may end at once, and that must not hold up the next."""
        out = self.those("out")
        most_out = max([MOST_PUBLISHING, *(4 * seat.batch_size for seat in out[-1:])])
        return len(out) >= most_out or len(self._slow()) > MOST_SLOW_IN_ALL

    def stalled_accounts(self) -> set[int]:
        counts = Counter(seat.attempt.claim.account_id for seat in self._slow())
        return {account for account, count in counts.items() if count > MOST_SLOW}

    def busy_seconds(self) -> float | None:
        """Until it could take another job, if that is known."""
        etas = [step.progress.eta_seconds for seat in self.those("inside") if (step := seat.attempt.latest)]
        if not self.work():
            return max((eta or 0 for eta in etas), default=0)
        return max((eta for eta in etas if eta is not None), default=None)

    def _forget_if_over(self, seat: Seat) -> None:
        if seat.closed and seat.state != "inside":
            del self.seats[seat.attempt.attempt_id]

    def _slow(self) -> list[Seat]:
        return [seat for seat in self.those("fetching") if time.monotonic() - seat.since > FETCH_SECONDS]

    def _can_join(self, seat: Seat) -> bool:
        peers = foremost(other for other in self.those("inside") if not other.decoding)
        alike = bool(peers) and all((peer.kind, peer.priority) == (seat.kind, seat.priority) for peer in peers)
        return alike and seat.shares and all(other.shares for other in self.those("inside")) and room(peers) > 0

    def _turn_away(self, seat: Seat) -> None:
        seat.state = "out"
        seat.attempt.deliver(Ended(seat.attempt.attempt_id, "stopped"))

    def _meter(self) -> None:
        """The time since the last call goes, in equal parts, to the jobs that had the turns."""
        now, first = time.monotonic(), foremost(self.those("inside"))
        for seat in first:
            seat.since = now
        payers = [] if self._engine.mid_load else self.decoding() or [s for s in first if s.quality == first[0].quality]
        for seat in payers:
            seat.gpu_seconds += (now - self._metered_at) / len(payers)
        self._metered_at = now
