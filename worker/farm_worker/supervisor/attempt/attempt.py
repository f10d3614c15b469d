"""One attempt, on a thread of its own, from the claim until the job is published or handed back."""

import shutil
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import structlog

from farm.server.jobs import transitions
from farm.server.outbound import http
from farm.server.outbound.policy import Policy
from farm.server.queue.claim import Claim
from farm.server.services import Services
from farm.spec import limits
from farm.spec.errors import FarmError, LeaseLost, Unavailable
from farm.spec.job import Failure, Setback
from farm.spec.request import JobRequest
from farm.spec.resolve import resolve
from farm_worker import blame
from farm_worker.protocol import (
    Ended,
    Ending,
    JobReport,
    Journalled,
    Loaded,
    Previewed,
    Rendered,
    Start,
    Stepped,
    Stop,
    Workspace,
)
from farm_worker.supervisor.attempt.previews import Previews
from farm_worker.supervisor.attempt.publisher import Publisher
from farm_worker.supervisor.attempt.transfers import Transfers
from farm_worker.supervisor.weights import fetch_weights

URL_SECONDS = 300
HANDED_BACK = Failure(code="released", message="The worker handed the job back.")
SETBACKS: dict[Ending, Setback] = {"errored": "errored", "crashed": "crashed", "out_of_memory": "out_of_memory"}


@dataclass(frozen=True)
class Closed:
    """The attempt has written all that it will."""

    ended: Ended


class Attempt:
    def __init__(
        self, services: Services, claim: Claim, model: Loaded, engine: Callable[[Start | Stop], None], spool: Path
    ) -> None:
        self.claim, self.model = claim, model
        self.attempt_id = f"{claim.lease.job_id}-{claim.lease.attempt}"
        self.latest: Stepped | None = None
        self._services, self._engine = services, engine
        self._workspace = Workspace(spool / self.attempt_id)
        self._inbox: SimpleQueue[Journalled | Rendered | Ended] = SimpleQueue()
        self._lost, self._stopping, self._starting = threading.Event(), threading.Event(), threading.Lock()
        self._transfers = Transfers(services, claim.lease, self._lost)
        self._previews = Previews(services, claim.lease, self._workspace)
        self._last_rendered = -1
        self._postponed: Failure | None = None
        self._log = structlog.get_logger().bind(job=claim.lease.job_id, attempt=claim.lease.attempt)

    def start(self, on_close: Callable[[Closed], None]) -> None:
        threading.Thread(target=lambda: on_close(Closed(self.run())), name=self.attempt_id, daemon=True).start()

    def deliver(self, report: JobReport) -> None:
        if isinstance(report, Stepped):
            self.latest = report
            return
        if isinstance(report, Previewed):
            self._previews.offer(report.number)
            return
        if isinstance(report, Rendered):
            self._last_rendered = report.part
        self._inbox.put(report)

    def stop(self) -> None:
        """Leave the GPU after the call in flight, keeping all that is done."""
        with self._starting:
            self._stopping.set()
            self._engine(Stop(self.attempt_id))

    def lose(self) -> None:
        self._lost.set()
        self.stop()

    def postpone(self, cause: str) -> None:
        """Stop without waiting for the bucket, and hand the job back with this sentence as the reason."""
        self._postponed = Failure(code=Unavailable.code, message=cause)
        self._transfers.leave_bucket(cause)
        self.stop()

    def run(self) -> Ended:
        """Take the job as far as it goes, and record how that ended."""
        ended = self._outcome()
        self._previews.close()
        self.stop()
        try:
            self._record(ended)
        except Exception:  # noqa: BLE001 - the task boundary. An attempt that never closed would be renewed for ever.
            self._log.exception("ending_not_recorded", effect="the lease runs out")
        self._log.info("attempt_ended", how=ended.how, cause=ended.cause and ended.cause.message)
        shutil.rmtree(self._workspace.path, ignore_errors=True)
        return ended

    def _record(self, ended: Ended) -> None:
        try:
            if ended.how == "failed" and ended.cause:
                self._transfers.write(transitions.fail, ended.cause)
            elif ended.how != "rendered":
                setback = SETBACKS.get(ended.how, "released")
                self._transfers.write(transitions.set_back, setback, ended.cause or HANDED_BACK, shared=ended.shared)
        except LeaseLost:
            self._transfers.abandon()

    def _outcome(self) -> Ended:
        try:
            ended = self._render()
        except Exception as error:  # noqa: BLE001 - the task boundary
            if not isinstance(error, FarmError | OSError):
                self._log.exception("attempt_failed")
            verdict = blame.judge(error, self._workspace.path)
            ended = Ended(self.attempt_id, verdict.how, verdict.cause)
        if ended.how == "stopped" and self._postponed:
            return Ended(self.attempt_id, "postponed", self._postponed)
        return ended

    def _render(self) -> Ended:
        request = resolve(JobRequest.read(self.claim.request), self.model.card)
        self._workspace.path.mkdir(parents=True)
        publisher = Publisher(request, self.model.card, self._workspace, self._transfers)
        first_part = publisher.prepare(self.model.model_fingerprint, self._fetch)
        ended = (
            Ended(self.attempt_id, "rendered") if first_part is None else self._begin(request, publisher, first_part)
        )
        if ended.how == "rendered":
            publisher.publish(self.latest)
        return ended

    def _fetch(self, url: str, path: Path) -> None:
        def still_wanted() -> None:
            if self._stopping.is_set():
                raise LeaseLost("The attempt was stopped.")

        policy = Policy(self._services.settings.outbound_allow)
        http.download(policy, url, path, limits.FILE_BYTES, URL_SECONDS, still_wanted)

    def _begin(self, request: JobRequest, publisher: Publisher, first_part: int) -> Ended:
        claim = self.claim
        with ExitStack() as held:
            lend = partial(fetch_weights.lora_files, self._services, claim.lease, request, self.model.card)
            with publisher.timing("fetching"):
                loras = self._transfers.persist(lambda: held.enter_context(lend()))
            with self._starting:
                if self._stopping.is_set():
                    return Ended(self.attempt_id, "stopped")
                self._engine(
                    Start(self.attempt_id, request, claim.thrift, self._workspace, first_part, claim.priority, loras)
                )
            return self._follow(publisher)

    def _follow(self, publisher: Publisher) -> Ended:
        while not isinstance(report := self._inbox.get(), Ended):
            if isinstance(report, Journalled):
                publisher.store_chunk(report, superseded=report.part <= self._last_rendered)
            else:
                publisher.store_part(report.part)
        return report
