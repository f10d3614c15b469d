"""An engine's side as a helper: it computes what another engine's job asks for, one order at a time."""

import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

import structlog
import torch

from farm_worker import blame
from farm_worker.calls.device import raise_if_fatal
from farm_worker.calls.job_thread import Stopped
from farm_worker.engine.helping.channel import Channel, connect
from farm_worker.engine.helping.messages import (
    Closed,
    Compiling,
    Compute,
    Done,
    Farewell,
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

POLL_SECONDS = 0.01
"""How long a turn waits for an order, and so how long a command may wait for the engine."""
log = structlog.get_logger()


class Helper:
    def __init__(self, models: ModelCache, send: Callable[[Report], None]) -> None:
        self._models = models
        self._send = send
        self._help: Help | None = None
        self._channel: Channel | None = None
        self._inbox: SimpleQueue[Message] = SimpleQueue()

    @property
    def is_helping(self) -> bool:
        return self._help is not None

    def join(self, help: Help) -> None:
        model = self._models.loaded.get(help.model)
        if model is None:
            self._send(HelpEnded(help.attempt_id, "This worker no longer holds the model."))
            return
        try:
            self._channel = connect(help.socket)
        except OSError as error:
            self._send(HelpEnded(help.attempt_id, f"The job's engine can't be reached. {blame.describe(error)}"))
            return
        self._help = help
        self._inbox = SimpleQueue()
        self._channel.start(self._inbox.put)
        self._channel.send(Offer(help.attempt_id, help.worker, model.identity))

    def leave(self, cause: str, *, lasting: bool = False) -> None:
        """The job's LoRAs are taken out of the model."""
        help = self._help
        if help is None or self._channel is None:
            return
        self._channel.close()
        self._help = None
        self._models.loaded[help.model].executor.prepare(STOCK)
        self._send(HelpEnded(help.attempt_id, cause, lasting))

    def turn(self, is_wanted: Callable[[], bool]) -> None:
        """Carry out the next order, if one comes soon. Compiling gives way if the engine `is_wanted` for other work."""
        with suppress(Empty):
            match message := self._inbox.get(timeout=POLL_SECONDS):
                case Farewell(cause, lasting):
                    self.leave(cause, lasting=lasting)
                case Closed():
                    self.leave("The job's engine has gone.")
                case Compute():
                    self._obey(message, is_wanted)

    def _obey(self, order: Order, is_wanted: Callable[[], bool]) -> None:
        assert self._help and self._channel
        channel = self._channel
        device = self._models.loaded[self._help.model].device

        def on_compile() -> None:
            if is_wanted():
                raise Stopped
            channel.send(Compiling())

        try:
            with before_each_compile(on_compile):
                channel.send(self._compute(order, self._help.model))
        except Stopped:
            self.leave("This worker has work of its own.")
            return
        except Exception as error:  # noqa: BLE001 - the job boundary: the owner finds out whether its job is at fault
            raise_if_fatal(error, device)
            cause = blame.describe(error)
        else:
            return
        # Outside the handler, where the error no longer holds the call's tensors.
        log.info("helping_failed", attempt=self._help.attempt_id, cause=cause)
        self.leave(cause, lasting=True)
        torch.cuda.empty_cache()

    def _compute(self, order: Compute, model_name: str) -> Done:
        started = time.monotonic()
        executor = self._models.bring(model_name, order.recipe).executor
        executor.prepare(order.recipe)
        launched = executor.launch(unpack(order.call), replayable=False)
        output = pack(launched.output())
        return Done(time.monotonic() - started, output, launched.compiled, launched.attention)
