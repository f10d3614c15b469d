"""One attempt at a job or a part of it, from the claim to its ending: prepare, render, store, publish, record."""

import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

import structlog

from farm.server.jobs import checkpoints, split, transitions
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.claim import Claim
from farm.server.jobs.fingerprints import Fingerprints
from farm.server.outbound.policy import Policy
from farm.server.services import Services
from farm.spec import source_fit
from farm.spec.errors import FarmError, LeaseLost, Unavailable
from farm.spec.job import Failure, Metrics, Setback
from farm.spec.plan import Plan, make_plan
from farm.spec.request import SOUNDTRACK, JobRequest
from farm.spec.resolve import footage_input, resolve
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
)
from farm_worker.supervisor.attempt import previews, uploads
from farm_worker.supervisor.attempt.inputs import ExcerptFeeder, InputFetcher, with_source_cuts
from farm_worker.supervisor.attempt.phases import PhaseLog
from farm_worker.supervisor.attempt.resume import StoredWork
from farm_worker.supervisor.attempt.reuse import Reuser
from farm_worker.supervisor.attempt.transfers import Transfers
from farm_worker.supervisor.weights import fetch_weights
from farm_worker.workspace import Workspace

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
        self.phases = PhaseLog(claim.lease)
        self.log = structlog.get_logger().bind(
            job=claim.lease.job_id, attempt=claim.lease.attempt, request_id=claim.request_id
        )
        self._services = services
        self._engine = engine
        self._workspace = Workspace(spool / self.attempt_id)

        self._reports: SimpleQueue[Journalled | Rendered | Ended] = SimpleQueue()
        self._preview_numbers: SimpleQueue[int | None] = SimpleQueue()
        self._last_rendered = -1
        self._fingerprints: Fingerprints | None = None
        self._reused: set[int] = set()
        self._stage_seconds: dict[str, float] = defaultdict(float)

        self._stopped = False
        self._lost = False
        self._postponed: Failure | None = None
        self._start_or_stop = threading.Lock()
        self._open_transfers()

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
        except Exception:  # The task boundary. An attempt that never closed would be renewed for ever.
            self.log.exception("ending_not_recorded", effect="the lease runs out")
        self.log.info("attempt_ended", how=ended.how, cause=ended.cause.message if ended.cause else None)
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
                self._last_rendered = report.window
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

    def _open_transfers(self) -> None:
        """Make two sets of transfers: a stop breaks off preparing, but what is rendered is still stored."""
        self._preparing = Transfers(self._services, self.claim.lease, self._raise_if_stopped)
        self._storing = Transfers(self._services, self.claim.lease, self._raise_if_lost_or_postponed)

    def _work(self) -> Ended:
        self._workspace.path.mkdir(parents=True)
        request = self._resolve()
        plan = make_plan(request, self.model.card)
        if plan.excerpted and plan.total_windows > 1 and self.claim.lease.part is None:
            self._divide(request, plan)
        encoder = Encoder(request, plan, self._workspace, check=self._storing.check)

        whole = range(plan.total_windows)
        lease = self.claim.lease
        part = whole if lease.part is None else plan.part(lease.part, self.claim.parts)

        share = plan.passes(part) / plan.passes(whole)
        earlier = self._preparing.write(checkpoints.begin, request, self.model.model_fingerprint, share)
        inputs = self._input_fetcher(request, plan)
        finished = self._prepare(encoder, inputs, part, earlier)
        ended = Ended(self.attempt_id, "rendered")
        if len(finished) < len(part):
            ended = self._render(encoder, inputs.reader, part, finished)
        if ended.how == "rendered" and self._finish_part():
            self._publish(encoder, rendered_here=set(part) - finished)
        return ended

    def _divide(self, request: JobRequest, plan: Plan) -> None:
        """Split a job whose source has just been measured, and go on as its first part."""
        parts = self._storing.write(split.divide, request, plan)
        if parts == 1:
            return
        self.claim = replace(self.claim, lease=replace(self.claim.lease, part=0), parts=parts)
        self._open_transfers()
        self._storing.write(split.open_parts)
        for _ in range(parts - 1):
            self._services.bus.job_queued(self.claim.model, self.claim.lease.job_id)

    def _prepare(self, encoder: Encoder, inputs: InputFetcher, part: range, earlier: list[Artifact]) -> set[int]:
        """Fetch stored work and inputs, and take what can be reused. Returns the windows that need no rendering."""
        request = encoder.request
        plan = encoder.plan
        with self._timing("fetching"):
            finished = StoredWork(self._preparing, self.claim, encoder).restore(earlier, part)
            missing = set(part) - finished
            inputs.fetch_all(earlier, {SOUNDTRACK, *plan.excerpted, *plan.sources_of(missing)})
        if _stores_windows(encoder):
            ingredients = inputs.ingredients(self.model.model_fingerprint)
            self._fingerprints = Fingerprints(request, plan, ingredients, inputs.reader.excerpt_hashes)
            self._fingerprints.recall([artifact for artifact in earlier if artifact.part in finished])
        self._reused = finished & {artifact.part for artifact in earlier if artifact.facts.get("reused")}
        if request.reuse and missing and self._fingerprints:
            with self._timing("reusing"):
                reuser = Reuser(self._preparing, self._storing, encoder, self._fingerprints)
                self._reused.update(reuser.take(request.reuse, missing))
        return finished | self._reused

    def _render(self, encoder: Encoder, reader: InputReader, part: range, finished: set[int]) -> Ended:
        feeder = ExcerptFeeder(reader, encoder.plan, part, finished)
        with ExitStack() as lora_locks:
            with self._timing("fetching"):
                loras = self._fetch_loras(encoder.request, lora_locks)
                feeder.begin()
            if encoder.request.previews:
                self._start_previews()
            self._start_engine(encoder.request, part, finished, loras)
            return self._store_reports(encoder, feeder)

    def _resolve(self) -> JobRequest:
        """Fill in the request's defaults. Its source is fetched first, if its size or length depend on that."""
        card = self.model.card
        asked = JobRequest.read(self.claim.request)
        request = resolve(asked, card)
        name = source_fit.input_to_measure(asked, card)
        if name is None and footage_input(asked, card) is None:
            return request
        earlier = self._preparing.write(checkpoints.held, ["input"])
        asked = with_source_cuts(asked, card, earlier)
        if name is None:
            return resolve(asked, card)
        with self._timing("fetching"):
            source = self._input_fetcher(request, make_plan(request, card)).measure(name, earlier)
        return source_fit.resolve_by(source, asked, card)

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

    def _start_engine(self, request: JobRequest, part: range, finished: set[int], loras: tuple[LoraFile, ...]) -> None:
        start = Start(
            attempt_id=self.attempt_id,
            request=request,
            memory_mode=self.claim.memory_mode,
            workspace=self._workspace,
            part=part,
            loras=loras,
            finished=frozenset(finished),
        )
        with self._start_or_stop:
            self._raise_if_stopped()
            self._engine(start)

    def _store_reports(self, encoder: Encoder, feeder: ExcerptFeeder) -> Ended:
        """Store each journal chunk and each window as the engine makes it, until the job leaves the engine."""
        while True:
            report = self._reports.get()
            if isinstance(report, Ended):
                return report
            if isinstance(report, Journalled):
                self._store_chunk(report)
            else:
                self._store_window(encoder, report.window)
                feeder.advance()

    def _store_chunk(self, report: Journalled) -> None:
        path = self._workspace.chunk(report.window, report.first_call)
        if report.window > self._last_rendered:  # a finished window needs no journal
            with self._timing("journalling"):
                uploads.store_chunk(self._storing, path, report)
        path.unlink()

    def _store_window(self, encoder: Encoder, number: int) -> None:
        with self._timing("encoding"):
            encoder.encode(number)
        if self._fingerprints:
            with self._timing("uploading"):
                uploads.store_window(self._storing, encoder, number, self._fingerprints, reused=False)
            self._workspace.carry(number).unlink(missing_ok=True)

    def _finish_part(self) -> bool:
        """Returns whether the whole job is now rendered, which leaves it to this attempt to publish."""
        if self.claim.lease.part is None:
            return True
        return self._storing.write(self.phases.written_with(split.finish_part), self._metrics())

    def _publish(self, encoder: Encoder, rendered_here: set[int]) -> None:
        self.phases.enter("publishing")
        stored_work = StoredWork(self._storing, self.claim, encoder)
        with self._timing("fetching"):
            stored_work.fetch_finished(at_hand=rendered_here)
        published = []
        for output in range(encoder.plan.outputs):
            try:
                with self._timing("encoding"):
                    path, media, poster = encoder.assemble(output)
            except DamagedPiece as error:
                self._storing.abandon()
                rewound = stored_work.render_again(error.window)
                if error.window not in rendered_here:  # the bucket's damage costs the job no try
                    raise rewound from None
                raise
            with self._timing("uploading"):
                published += uploads.upload_output(self._storing, output, path, media, poster, encoder.cuts)
        total_steps = self.latest.progress.total_steps if self.latest else None
        self._storing.write(self.phases.written_with(transitions.succeed), published, self._metrics(), total_steps)

    def _metrics(self) -> Metrics:
        """The engine's, with the times of this process added."""
        metrics = self.latest.metrics if self.latest else Metrics()
        own = {stage: round(seconds, 3) for stage, seconds in self._stage_seconds.items()}
        added = {"stage_seconds": metrics.stage_seconds | own, "reused_windows": len(self._reused)}
        return metrics.model_copy(update=added)

    def _judge(self, error: Exception) -> Ended:
        if not isinstance(error, FarmError | OSError):
            self.log.exception("attempt_failed")
        judgement = blame.judge(error, self._workspace.path)
        return Ended(self.attempt_id, judgement.how, judgement.cause)

    def _record(self, ended: Ended) -> None:
        """Fail the job or hand it back. One that was rendered has already succeeded."""
        recording = Transfers(self._services, self.claim.lease, self._raise_if_lost)
        try:
            if ended.how == "failed" and ended.cause:
                recording.write(self.phases.written_with(transitions.fail), ended.cause)
            elif ended.how != "rendered":
                setback = SETBACKS.get(ended.how, "released")
                cause = ended.cause or HANDED_BACK
                recording.write(self.phases.written_with(transitions.set_back), setback, cause, shared=ended.shared)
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


def _stores_windows(encoder: Encoder) -> bool:
    """A job of one window goes straight on to its output, unless it may reuse another or be reused."""
    return encoder.plan.total_windows > 1 or bool(encoder.request.scenes or encoder.request.reuse)
