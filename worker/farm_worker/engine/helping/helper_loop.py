"""An engine's side as a helper: it computes what another engine's job asks for, one order at a time."""

import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

import structlog

from farm_worker import blame
from farm_worker.calls.device import raise_if_fatal
from farm_worker.calls.job_thread import Stopped
from farm_worker.engine.helping.channel import connect
from farm_worker.engine.helping.group_member import GroupMember
from farm_worker.engine.helping.messages import (
    Closed,
    Compiling,
    Compute,
    ComputeShare,
    Disband,
    Done,
    Farewell,
    Form,
    Message,
    Offer,
    Order,
    pack,
    unpack,
)
from farm_worker.engine.model_cache import ModelCache
from farm_worker.protocol import Help, HelpEnded, Report
from farm_worker.speed.recipe import STOCK
from farm_worker.speed.regions import before_each_compile
from farm_worker.speed.sequence.errors import SplitFailed

POLL_SECONDS = 0.01
"""How long a turn waits for an order, and so how long a command may wait for the engine."""
OWN_WORK = "This worker is needed elsewhere."
log = structlog.get_logger()


class HelperLoop:
    def __init__(self, models: ModelCache, send: Callable[[Report], None], pulse: Callable[[], None]) -> None:
        self._models = models
        self._send = send
        self._pulse = pulse
        self._visit: _Visit | None = None

    @property
    def is_helping(self) -> bool:
        return self._visit is not None

    def join(self, command: Help) -> None:
        if command.model not in self._models.loaded:
            self._send(HelpEnded(command.attempt_id, "This worker no longer holds the model."))
            return
        try:
            self._visit = _Visit(command, self._models, self._pulse)
        except OSError as error:
            self._send(HelpEnded(command.attempt_id, f"The job's engine can't be reached. {blame.describe(error)}"))

    def leave(self, cause: str = OWN_WORK, *, lasting: bool = False) -> None:
        visit = self._visit
        self._visit = None
        if visit:
            visit.end()
            self._send(HelpEnded(visit.attempt_id, cause, lasting))

    def turn(self, is_wanted: Callable[[], bool]) -> None:
        """Act on the owner's next message, if one comes soon.

        Compiling, and a long wait for another rank, give way if the engine `is_wanted` for other work.
        """
        assert self._visit
        try:
            farewell = self._visit.turn(is_wanted)
        except Stopped:
            farewell = Farewell(OWN_WORK)
        except Exception as error:  # noqa: BLE001 - the job boundary: the owner finds out whether its job is at fault
            raise_if_fatal(error, self._visit.model.device)
            farewell = Farewell(blame.describe(error), lasting=True)
            log.info("helping_failed", attempt=self._visit.attempt_id, cause=farewell.cause)
        if farewell:  # outside the handler, where the error no longer holds the call's tensors
            self.leave(farewell.cause, lasting=farewell.lasting)


class _Visit:
    """The time that a helper spends with one attempt."""

    def __init__(self, command: Help, models: ModelCache, pulse: Callable[[], None]) -> None:
        self.attempt_id = command.attempt_id
        self.model = models.loaded[command.model]
        self._model_name = command.model
        self._models = models
        self._pulse = pulse
        self._is_wanted: Callable[[], bool] = lambda: False
        self._member: GroupMember | None = None
        self._has_compiled = False
        """For the present order."""
        self._due_at = 0.0
        """When the present share should have been finished."""
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._channel = connect(command.socket)
        self._channel.start(self._inbox.put)
        self._channel.send(Offer(command.attempt_id, command.worker, self.model.identity))

    def turn(self, is_wanted: Callable[[], bool]) -> Farewell | None:
        """Returns why the visit is over, if it is."""
        self._is_wanted = is_wanted
        try:
            message = self._inbox.get(timeout=POLL_SECONDS)
        except Empty:
            return None
        match message:
            case Farewell():
                return message
            case Closed():
                return Farewell("The job's engine has gone.")
            case Compute() | ComputeShare():
                self._obey(message)
            case Form():
                self._disband()
                self._member = GroupMember(message, self.model.device, self._channel.send, self._on_wait)
            case Disband():
                self._disband()
        return None

    def end(self) -> None:
        """Leave the owner and any group, and take the job's LoRAs out of the model."""
        self._channel.close()
        self._disband()
        self.model.executor.prepare(STOCK)

    def _obey(self, order: Order) -> None:
        self._has_compiled = False
        with before_each_compile(self._on_compile):
            done = self._compute(order) if isinstance(order, Compute) else self._compute_share(order)
        self._channel.send(done)

    def _compute(self, order: Compute) -> Done:
        started = time.monotonic()
        executor = self._models.bring(self._model_name, order.recipe).executor
        executor.prepare(order.recipe)
        launched = executor.launch(unpack(order.call), replayable=False)
        output = pack(launched.output())
        return Done(time.monotonic() - started, output, launched.compiled, launched.attention)

    def _compute_share(self, order: ComputeShare) -> Done:
        assert self._member
        started = time.monotonic()
        self._due_at = started + order.patience
        call = unpack(order.call)
        executor = self.model.executor
        try:
            group = self._member.group(order.patience)
            launched = executor.launch_split(call, order.split, group)
        except SplitFailed as failure:
            if _is_own_fault(failure, order):
                raise
            if self._has_compiled:  # the others didn't wait for that, and shouldn't have to next time
                executor.rehearse_split(call, order.split)
            return Done(time.monotonic() - started, split_failed=True)
        output = pack(launched.output()) if group.rank == 0 else None
        return Done(time.monotonic() - started, output, launched.compiled, launched.attention)

    def _disband(self) -> None:
        if self._member:
            self._member.close()
            self._member = None

    def _on_compile(self) -> None:
        if self._is_wanted():
            raise Stopped
        self._has_compiled = True
        self._channel.send(Compiling())

    def _on_wait(self) -> None:
        self._pulse()
        if self._is_wanted() and time.monotonic() > self._due_at:
            raise Stopped


def _is_own_fault(failure: SplitFailed, order: ComputeShare) -> bool:
    """Whether this helper broke a split call, and so should leave.

    An error in a call that is being checked is likelier the model's, and the helper may be of other use.
    """
    if failure.__cause__ and blame.is_out_of_memory(failure.__cause__):
        return True
    return failure.own_error is not None and not order.split.is_checked
