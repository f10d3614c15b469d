"""The Celery worker inside each of the farm's workers and keepers."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from celery import Celery, bootsteps
from celery.worker.control import control_command

from farm.server.bus.app import (
    JOB_QUEUED,
    LOOK_FOR_WORK,
    QUEUES_CHANGED,
    RECHECK_LEASES,
    RUN_ATTEMPT,
    SEND_WEBHOOKS,
    node_name,
    node_queue,
    node_queue_name,
)
from farm.server.bus.attempts import AttemptTasks
from farm.server.bus.sender import Bus

MOST_TASKS = 256
"""At once. Threads are made as they are needed, and it is admission that limits a worker's attempts."""
CANT_REVOKE = "Postgres holds the farm's jobs, so revoking a task changes nothing. Use `farm jobs cancel JOB`."


class Consumer:
    """Runs on a background thread, and leaves signals and the main thread to its process. A process has one."""

    def __init__(self, bus: Bus, name: str, on_wake: Callable[[], None], on_recheck: Callable[[], None]) -> None:
        bus.turn_off_if_cluster()
        self._bus = bus
        self._name = name
        self._attempts = AttemptTasks(bus, name)
        self._wanted: frozenset[str] = frozenset()
        self._added: frozenset[str] = frozenset()
        self._connected: Any = None
        """Celery's own consumer, while it has a connection."""
        if bus.off:
            return
        app = bus.app
        _register_tasks(app, on_wake, self._attempts)
        _register_commands(on_wake, on_recheck)
        app.steps["consumer"].add(self._bootstep())
        app.amqp.queues.add(node_queue(name))
        app.set_default()  # the pool's threads look tasks up there
        # It warns whenever it puts back a message that came just after the worker had filled up, which is routine.
        logging.getLogger("kombu.transport.virtual.base").setLevel(logging.ERROR)
        worker: Any = app.WorkController(
            hostname=node_name(name),
            pool_cls="threads",
            concurrency=MOST_TASKS,
            queues=[node_queue_name(name)],
            without_gossip=True,
            without_mingle=True,
        )
        threading.Thread(target=worker.start, name="celery", daemon=True).start()

    def listen(self, *queues: str) -> None:
        """Consume those queues and the process's own, and no others."""
        if frozenset(queues) == self._wanted:
            return
        self._wanted = frozenset(queues)
        if consumer := self._connected:
            consumer.call_soon(self._update_queues)

    def run_attempt(self, job_id: str, attempt: int, body: Callable[[], str]) -> None:
        """Have `body` run exactly once, on another thread, as a task that names the job. It returns how that ended."""
        self._attempts.start(job_id, attempt, body)

    def _bootstep(self) -> type[bootsteps.StartStopStep]:
        """Make the step that Celery starts with each new connection, and stops when it has lost one."""
        on_connection = self._on_connection

        class FollowConnection(bootsteps.StartStopStep):
            requires = ("celery.worker.consumer.tasks:Tasks",)

            def start(self, parent: Any) -> None:
                on_connection(parent)

            def stop(self, parent: Any) -> None:
                on_connection(None)

        return FollowConnection

    def _on_connection(self, consumer: Any) -> None:
        self._connected = consumer
        self._attempts.redis_is_quick = consumer is not None
        self._update_queues()

    def _update_queues(self) -> None:
        """Runs on Celery's thread. Celery itself remembers the queues from one connection to the next."""
        if self._connected is None:
            return
        wanted = self._wanted
        has_new_queues = not wanted <= self._added
        self._added |= wanted  # first, since the connection may fail half way
        for name in self._added - wanted:
            self._connected.cancel_task_queue(name)
        for name in wanted:
            self._connected.add_task_queue(name)
        self._added = wanted
        if has_new_queues:
            # Celery is in a blocking read of the old queues, which would last up to a second more.
            self._bus.queues_changed(self._name)


def _register_tasks(app: Celery, on_wake: Callable[[], None], attempts: AttemptTasks) -> None:
    @app.task(name=JOB_QUEUED, shared=False)
    def job_queued(job_id: str) -> None:
        on_wake()

    @app.task(name=RUN_ATTEMPT, shared=False)
    def run_attempt(job_id: str, attempt: int) -> str:
        return attempts.on_task(job_id, attempt)

    @app.task(name=QUEUES_CHANGED, shared=False, send_events=False)
    def queues_changed() -> None:
        pass

    @app.task(name=SEND_WEBHOOKS, shared=False)
    def send_webhooks() -> None:
        on_wake()


def _register_commands(on_wake: Callable[[], None], on_recheck: Callable[[], None]) -> None:
    """Add the farm's two broadcasts, and replace those of Celery's commands that would go behind Postgres's back."""
    control_command(name=RECHECK_LEASES)(lambda state: on_recheck())
    control_command(name=LOOK_FOR_WORK)(lambda state: on_wake())
    control_command(name="shutdown")(_shut_down)
    for name in ("revoke", "revoke_by_stamped_headers", "terminate"):
        control_command(name=name)(lambda state, **arguments: {"error": CANT_REVOKE})


def _shut_down(state: object, **arguments: object) -> dict[str, str]:
    """End the whole process as SIGTERM does, so that a worker hands its jobs back."""
    os.kill(os.getpid(), signal.SIGTERM)
    return {"ok": "shutting down"}
