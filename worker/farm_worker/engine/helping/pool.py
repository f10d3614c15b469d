"""The helpers of one attempt: how many it wants, who has joined, and what they have cost it."""

import threading
from collections.abc import Callable

from farm_worker.calls.task import HelpTally
from farm_worker.engine.helping.messages import Closed, Compiling, Done, Farewell, Formed, Message, Offer
from farm_worker.engine.helping.remote import RemoteHelper
from farm_worker.protocol import HelpWanted, Report

NOT_WANTED = "The job has all the helpers that it can use."


class HelperPool:
    """Helpers come and go on their channels' threads, at any moment. The supervisor is told of each change."""

    def __init__(
        self,
        attempt_id: str,
        identity: tuple[str, ...],
        tally: HelpTally,
        send: Callable[[Report], None],
    ) -> None:
        self.helpers: tuple[RemoteHelper, ...] = ()
        """In the order in which they joined."""
        self.wanted = 0
        self._attempt_id = attempt_id
        self._identity = identity
        self._tally = tally
        self._send = send
        self._call_seconds = 0.0
        self._lock = threading.RLock()

    def want(self, count: int, call_seconds: float = 0, *, lasting: bool = False) -> None:
        """Those over the count are sent away, the latest first. `lasting`: they need not come again."""
        if count == self.wanted and bool(call_seconds) == bool(self._call_seconds):
            return
        with self._lock:
            self.wanted = count
            self._call_seconds = call_seconds
            for helper in self.helpers[count:]:
                helper.send_away(NOT_WANTED, lasting=lasting)
            self.helpers = self.helpers[:count]
            self._report()

    def admit(self, helper: RemoteHelper, offer: Offer) -> Farewell | None:
        """Take a helper on, or say why not."""
        if offer.identity != self._identity:
            return Farewell("The two workers' models, devices or libraries differ.", lasting=True)
        with self._lock:
            if len(self.helpers) >= self.wanted:
                return Farewell(NOT_WANTED)
            self.helpers = (*self.helpers, helper)
            self._report()
        return None

    def dismiss(self, helper: RemoteHelper, cause: str, *, lasting: bool = False) -> None:
        helper.send_away(cause, lasting=lasting)
        self._remove(helper)

    def on_message(self, helper: RemoteHelper, message: Message) -> None:
        match message:
            case Done():
                with self._lock:
                    self._tally.seconds += message.seconds
                helper.on_reply(message)
            case Compiling():
                helper.on_reply(message)
            case Formed():
                helper.on_formed(message)
            case Closed():
                helper.on_gone()
                self._remove(helper)

    def _remove(self, helper: RemoteHelper) -> None:
        with self._lock:
            if helper in self.helpers:
                self.helpers = tuple(other for other in self.helpers if other is not helper)
                self._report()

    def _report(self) -> None:
        self._send(HelpWanted(self._attempt_id, self.wanted, len(self.helpers), self._call_seconds))
