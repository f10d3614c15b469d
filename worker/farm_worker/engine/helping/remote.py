"""A helper as the owner sees it: the one order that it has, and whether its answers can be trusted."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path

from farm_worker.engine.helping.channel import Channel
from farm_worker.engine.helping.messages import Compiling, Disband, Done, Farewell, Form, Formed, Order

POLL_SECONDS = 0.1


@dataclass(eq=False)
class Reply:
    """What has come of an order so far."""

    done: Done | None = None
    is_compiling: bool = False
    asked_at: float = field(default_factory=time.monotonic)
    news: threading.Event = field(default_factory=threading.Event)
    """Set once there is no point in waiting: the helper has answered, begun to compile, or gone."""

    def wait(self, seconds: float, on_wait: Callable[[], None]) -> Done | None:
        deadline = time.monotonic() + seconds
        while not self.news.wait(min(POLL_SECONDS, deadline - time.monotonic())) and time.monotonic() < deadline:
            on_wait()
        return self.done


class RemoteHelper:
    """The engine's thread gives the orders, and the channel's thread brings the replies."""

    def __init__(self, worker: str, channel: Channel) -> None:
        self.worker = worker
        self.passed: set[Hashable] = set()
        """The kinds of call on which its answer has agreed with the owner's."""
        self.is_gone = False
        self._channel = channel
        self._awaited: Reply | None = None
        self._forming: dict[Path, Callable[[Formed], None]] = {}

    @property
    def is_free(self) -> bool:
        return self._awaited is None and not self.is_gone

    @property
    def silent_seconds(self) -> float:
        """How long it has owed an answer, unless it compiles."""
        reply = self._awaited
        return 0 if reply is None or reply.is_compiling else time.monotonic() - reply.asked_at

    def is_late(self, seconds: float) -> bool:
        """Whether it compiles, or has owed an answer for longer than that."""
        reply = self._awaited
        return self.is_gone or (reply is not None and reply.is_compiling) or self.silent_seconds > seconds

    def wait_until_free(self, seconds: float) -> bool:
        if reply := self._awaited:
            reply.news.wait(seconds)
        return self.is_free

    def ask_to_form(self, form: Form, on_formed: Callable[[Formed], None]) -> None:
        self._forming[form.folder] = on_formed
        self._channel.send(form)

    def disband(self) -> None:
        self._channel.send(Disband())

    def ask(self, order: Order) -> Reply:
        reply = Reply()
        self._awaited = reply
        if self.is_gone:
            reply.news.set()
        self._channel.send(order)
        return reply

    def send_away(self, cause: str, *, lasting: bool = False) -> None:
        self._channel.send(Farewell(cause, lasting))
        self._channel.close()
        self.on_gone()

    def on_reply(self, message: Compiling | Done) -> None:
        reply = self._awaited
        if reply is None:
            return
        if isinstance(message, Done):
            reply.done = message
            self._awaited = None
        else:
            reply.is_compiling = True
        reply.news.set()

    def on_formed(self, formed: Formed) -> None:
        self._forming.pop(formed.folder)(formed)

    def on_gone(self) -> None:
        self.is_gone = True
        if reply := self._awaited:
            reply.news.set()
