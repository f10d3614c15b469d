"""One attempt at a job, from the claim to its ending: prepare, render, store, publish, record."""

import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from queue import SimpleQueue

import structlog

from farm.server.jobs import checkpoints, transitions
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.claim import Claim
from farm.server.outbound.policy import Policy
from farm.server.services import Services
from farm.spec import sizes
from farm.spec.errors import FarmError, LeaseLost, Unavailable
from farm.spec.job import Failure, Metrics, Setback
from farm.spec.plan import Plan, make_plan
from farm.spec.request import JobRequest
from farm.spec.resolve import resolve
from farm_worker import blame
from farm_worker.blame import DamagedPiece
from farm_worker.media.inputs import InputReader
from farm_worker.media.outputs import Encoder
from farm_worker.protocol import (
    Ended,
    Ending,
    JobReport,
    Journalled,
    Loaded,
    LoraFile,
    Previewed,
    Rendered,
    Start,
    Stepped,
    Stop,
    Workspace,
)
from farm_worker.supervisor.attempt import previews, resume, uploads
from farm_worker.supervisor.attempt.inputs import InputFetcher
from farm_worker.supervisor.attempt.transfers import Transfers
from farm_worker.supervisor.weights import fetch_weights

HANDED_BACK = Failure(code="released", message="The worker handed the job back.")
SETBACKS: dict[Ending, Setback] = {
    "errored": "errored",
    "crashed": "crashed",
    "out_of_memory": "out_of_memory",
}
"""Any other ending that leaves the job unfinished is recorded as `released`."""


class Attempt:
    """`run` does the work, on one thread. Other threads call `deliver`, `stop`, `postpone` and `lose`."""

    def __init__(
        self,
        services: Services,
        claim: Claim,
        model: Loaded,
        engine: Callable[[Start | Stop], None],
        spool: Path,
    ) -> None:
        self.claim = claim
        self.model = model
        self.attempt_id = f"{claim.lease.job_id}-{claim.lease.attempt}"
        self.latest: Stepped | None = None
        self._services = services
        self._engine = engine
        self._workspace = Workspace(spool / self.attempt_id)
        self._log = structlog.get_logger().bind(job=claim.lease.job_id, attempt=claim.lease.attempt)

        self._reports: SimpleQueue[Journalled | Rendered | Ended] = SimpleQueue()
        self._preview_numbers: SimpleQueue[int | None] = SimpleQueue()
        self._last_rendered = -1
        self._stage_seconds: dict[str, float] = defaultdict(float)

        self._stopped = False
        self._lost = False
        self._postponed: Failure | None = None
        self._start_or_stop = threading.Lock()
        # A stop breaks off what prepares the render. What is already rendered is still stored.
        self._preparing = Transfers(services, claim.lease, self._raise_if_stopped)
        self._storing = Transfers(services, claim.lease, self._raise_if_lost_or_postponed)

    def run(self) -> Ended:
        """Take the job as far as it goes, and record how that ended."""
        try:
            ended = self._work()
        except Exception as error:  # noqa: BLE001 - the task boundary
            ended = self._judge(error)
        if ended.how == "stopped" and self._postponed:
            ended = Ended(self.attempt_id, "postponed", self._postponed)
        self.stop()
        self._preview_numbers.put(None)
        try:
            self._record(ended)
        except Exception:  # noqa: BLE001 - the task boundary. An attempt that never closed would be renewed for ever.
            self._log.exception("ending_not_recorded", effect="the lease runs out")
        self._log.info("attempt_ended", how=ended.how, cause=ended.cause and ended.cause.message)
        shutil.rmtree(self._workspace.path, ignore_errors=True)
        return ended

    def deliver(self, report: JobReport) -> None:
        """Take one of the engine's reports."""
        if isinstance(report, Stepped):
            self.latest = report
        elif isinstance(report, Previewed):
            self._preview_numbers.put(report.number)
        else:
            if isinstance(report, Rendered):
                self._last_rendered = report.part
            self._reports.put(report)

    def stop(self) -> None:
        """Leave the GPU after the call in flight, keeping all that is done."""
        with self._start_or_stop:
            self._stopped = True
            self._engine(Stop(self.attempt_id))

    def postpone(self, cause: str) -> None:
        """Stop without waiting for the bucket, and hand the job back with this sentence as the reason."""
        self._postponed = Failure(code=Unavailable.code, message=cause)
        self.stop()

    def lose(self) -> None:
        """Stop, and write nothing more: the lease is gone."""
        self._lost = True
        self.stop()

    def _work(self) -> Ended:
        self._workspace.path.mkdir(parents=True)
        request = self._resolve()
        plan = make_plan(request, self.model.card)
        encoder = Encoder(request, plan, self._workspace, check=self._storing.check)

        earlier = self._preparing.write(checkpoints.begin, request, self.model.model_fingerprint)
        with self._timing("fetching"):
            first_part = resume.restore(self._preparing, earlier, plan, self._workspace)
        ended = Ended(self.attempt_id, "rendered")
        if first_part < plan.parts:
            with ExitStack() as lora_locks:
                with self._timing("fetching"):
                    begins_an_output = first_part <= plan.parts - len(plan.windows)
                    names = [name for name in request.inputs if begins_an_output or name != plan.opening]
                    self._input_fetcher(request, plan).fetch_all(earlier, names)
                    loras = self._fetch_loras(request, lora_locks)
                if request.previews:
                    self._start_previews()
                self._start_engine(request, first_part, loras)
                ended = self._store_reports(encoder)
        if ended.how == "rendered":
            self._publish(encoder, earlier, first_part)
        return ended

    def _resolve(self) -> JobRequest:
        """Fill in the request's defaults. If it names no size, its picture is fetched for its shape."""
        card = self.model.card
        asked = JobRequest.read(self.claim.request)
        request = resolve(asked, card)
        name = sizes.shaping_input(asked, card)
        if name is None:
            return request
        earlier = self._preparing.write(checkpoints.begin, asked, self.model.model_fingerprint)
        with self._timing("fetching"):
            picture = self._input_fetcher(request, make_plan(request, card)).measure(name, earlier)
        return sizes.shaped_like(picture, request, card) if picture else request

    def _input_fetcher(self, request: JobRequest, plan: Plan) -> InputFetcher:
        reader = InputReader(
            request,
            plan,
            self.model.card,
            self._workspace,
            account=self.claim.account_id,
            check=self._preparing.check,
        )
        policy = Policy(self._services.settings.outbound_allow)
        return InputFetcher(request, reader, self._workspace, policy, self._preparing, self._storing)

    def _fetch_loras(self, request: JobRequest, locks: ExitStack) -> tuple[LoraFile, ...]:
        """The files stay on the disk until `locks` closes."""

        def borrow() -> tuple[LoraFile, ...]:
            check = self._preparing.check
            files = fetch_weights.lora_files(self._services, self.claim.lease, request, self.model.card, check)
            return locks.enter_context(files)

        return self._preparing.call_bucket(borrow) if request.loras else ()

    def _start_previews(self) -> None:
        transfers = Transfers(self._services, self.claim.lease, self._raise_if_stopped)
        arguments = (transfers, self._workspace, self._preview_numbers)
        threading.Thread(target=previews.show_newest, args=arguments, daemon=True).start()

    def _start_engine(self, request: JobRequest, first_part: int, loras: tuple[LoraFile, ...]) -> None:
        start = Start(
            attempt_id=self.attempt_id,
            request=request,
            memory_mode=self.claim.memory_mode,
            workspace=self._workspace,
            first_part=first_part,
            loras=loras,
        )
        with self._start_or_stop:
            self._raise_if_stopped()
            self._engine(start)

    def _store_reports(self, encoder: Encoder) -> Ended:
        """Store each journal chunk and each part as the engine makes it, until the job leaves the engine."""
        while True:
            report = self._reports.get()
            if isinstance(report, Ended):
                return report
            if isinstance(report, Journalled):
                self._store_chunk(report)
            else:
                self._store_part(encoder, report.part)

    def _store_chunk(self, report: Journalled) -> None:
        path = self._workspace.chunk(report.part, report.first_call)
        if report.part > self._last_rendered:  # a finished part needs no journal
            with self._timing("journalling"):
                uploads.store_chunk(self._storing, path, report)
        path.unlink()

    def _store_part(self, encoder: Encoder, part: int) -> None:
        with self._timing("encoding"):
            encoder.encode(part)
        if encoder.plan.parts > 1:  # a job of one part goes straight on to its output
            with self._timing("uploading"):
                uploads.store_part(self._storing, encoder, part)

    def _publish(self, encoder: Encoder, earlier: list[Artifact], first_part: int) -> None:
        with self._timing("fetching"):
            resume.fetch_finished_parts(self._storing, earlier, first_part, encoder)
        published = []
        for output in range(encoder.plan.outputs):
            try:
                with self._timing("encoding"):
                    path, media, poster = encoder.assemble(output)
            except DamagedPiece as error:
                self._storing.abandon()
                rewound = resume.render_again(self._storing, error.part)
                if error.part < first_part:
                    raise rewound from None
                raise
            with self._timing("uploading"):
                published += uploads.upload_output(self._storing, output, path, media, poster)
        total_steps = self.latest.progress.total_steps if self.latest else None
        self._storing.write(transitions.succeed, published, self._metrics(), total_steps)

    def _metrics(self) -> Metrics:
        """The engine's, with the times of this process added."""
        metrics = self.latest.metrics if self.latest else Metrics()
        own = {stage: round(seconds, 3) for stage, seconds in self._stage_seconds.items()}
        return metrics.model_copy(update={"stage_seconds": metrics.stage_seconds | own})

    def _judge(self, error: Exception) -> Ended:
        if not isinstance(error, FarmError | OSError):
            self._log.exception("attempt_failed")
        verdict = blame.judge(error, self._workspace.path)
        return Ended(self.attempt_id, verdict.how, verdict.cause)

    def _record(self, ended: Ended) -> None:
        """Fail the job or hand it back. One that was rendered has already succeeded."""
        recording = Transfers(self._services, self.claim.lease, self._raise_if_lost)
        try:
            if ended.how == "failed" and ended.cause:
                recording.write(transitions.fail, ended.cause)
            elif ended.how != "rendered":
                setback = SETBACKS.get(ended.how, "released")
                cause = ended.cause or HANDED_BACK
                recording.write(transitions.set_back, setback, cause, shared=ended.shared)
        except LeaseLost:
            self._storing.abandon()

    def _raise_if_stopped(self) -> None:
        if self._stopped:
            raise LeaseLost("The attempt was stopped.")

    def _raise_if_lost(self) -> None:
        if self._lost:
            raise LeaseLost("The lease is gone.")

    def _raise_if_lost_or_postponed(self) -> None:
        if self._lost or self._postponed:
            raise LeaseLost("The attempt was given up.")

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._stage_seconds[stage] += time.monotonic() - started
