"""An engine's side as the owner of jobs: it lets helpers in, and gives each to the attempt that it came for."""

from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary

from farm_worker import blame
from farm_worker.calls.task import Task
from farm_worker.engine.helping.arrangement import CompileBudget
from farm_worker.engine.helping.channel import Channel, Listener
from farm_worker.engine.helping.executor import HelpedExecutor
from farm_worker.engine.helping.messages import Farewell, Message, Offer
from farm_worker.engine.helping.pool import NOT_WANTED, HelperPool
from farm_worker.engine.helping.remote import RemoteHelper
from farm_worker.engine.helping.team import TeamContext
from farm_worker.engine.loaded_model import LoadedModel
from farm_worker.protocol import Configure, Note, Report, Start
from farm_worker.sharing import Sharing
from farm_worker.speed.recipe import Recipe


class SharedJobs:
    def __init__(self, settings: Configure, send: Callable[[Report], None], pulse: Callable[[], None]) -> None:
        self._split_seconds = settings.split_seconds
        self._socket = settings.socket
        self._send = send
        self._pulse = pulse
        self._executors: dict[str, HelpedExecutor] = {}
        self._budgets: WeakKeyDictionary[LoadedModel, CompileBudget] = WeakKeyDictionary()
        self._listener: Listener | None = None
        if settings.socket:
            try:
                self._listener = Listener(settings.socket, self._on_channel)
            except OSError as error:
                send(Note(f"Idle workers can't help with this one's jobs. Check TMPDIR. {blame.describe(error)}"))

    def on_start(self, start: Start, task: Task[Recipe], model: LoadedModel) -> None:
        if not (self._socket and self._listener and _can_be_helped(task.recipe)):
            return
        pool = HelperPool(start.attempt_id, model.identity, task.help, self._send)
        context = TeamContext(model, self._socket.parent, self._pulse)
        budget = self._budgets.setdefault(model, CompileBudget())
        executor = HelpedExecutor(task, context, pool, budget, self._split_seconds)
        executor.limit(start.max_helpers)
        task.executor = executor
        self._executors[start.attempt_id] = executor

    def on_end(self, attempt_id: str) -> None:
        if executor := self._executors.pop(attempt_id, None):
            executor.close()

    def on_turn(self, taking_it: Collection[Task[Recipe]]) -> None:
        """A job that must wait for others lets its helpers go, so that they can help those."""
        for executor in self._executors.values():
            if executor.pool.wanted and executor.task not in taking_it and executor.task.ready:
                executor.release_helpers()

    def limit(self, attempt_id: str, max_helpers: int | None) -> None:
        if executor := self._executors.get(attempt_id):
            executor.limit(max_helpers)

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def _on_channel(self, channel: Channel) -> None:
        channel.start(_Arrival(channel, self._pool_of))

    def _pool_of(self, attempt_id: str) -> HelperPool | None:
        executor = self._executors.get(attempt_id)
        return executor.pool if executor else None


class _Arrival:
    """Takes a new channel's messages: an offer first, and then whatever the helper's pool should hear."""

    def __init__(self, channel: Channel, pool_of: Callable[[str], HelperPool | None]) -> None:
        self._channel = channel
        self._pool_of = pool_of
        self._admitted: tuple[HelperPool, RemoteHelper] | None = None

    def __call__(self, message: Message) -> None:
        if self._admitted:
            pool, helper = self._admitted
            pool.on_message(helper, message)
        elif isinstance(message, Offer):
            self._answer(message)

    def _answer(self, offer: Offer) -> None:
        helper = RemoteHelper(offer.worker, self._channel)
        pool = self._pool_of(offer.attempt_id)
        refusal = pool.admit(helper, offer) if pool else Farewell(NOT_WANTED)
        if refusal:
            helper.send_away(refusal.cause, lasting=refusal.lasting)
        elif pool:
            self._admitted = (pool, helper)


def _can_be_helped(recipe: Recipe) -> bool:
    """A call can be answered from elsewhere if it can be from the journal, and the job leaves the model as it is."""
    return recipe.journalled and recipe.sharing is not Sharing.ALONE
