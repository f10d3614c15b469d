"""Sending the farm's tasks and broadcasts."""

import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import structlog

from farm.server.bus import cluster
from farm.server.bus.app import (
    JOB_QUEUED,
    LOOK_FOR_WORK,
    QUEUES_CHANGED,
    RECHECK_LEASES,
    RUN_ATTEMPT,
    SEND_WEBHOOKS,
    WEBHOOK_QUEUE,
    make_app,
    model_queue,
    node_name,
    node_queue_name,
)
from farm.server.settings import NO_REDIS, Settings

MOST_ANNOUNCED = 64
"""Of one submission's jobs for one model. Workers look again whenever a job ends, so more would add nothing."""
MOST_WAITING = 256
"""Messages in one queue. A full worker consumes none, so a busy farm would otherwise keep one for every job."""
MOST_UNSENT = 1000
log = structlog.get_logger()


class Bus:
    """Sends from a thread of its own, so that a slow or absent Redis holds nobody up. Any message may be lost."""

    def __init__(self, settings: Settings) -> None:
        self._url = settings.redis_url.get_secret_value()
        self.off = self._url == NO_REDIS
        self.app = make_app("memory://" if self.off else self._url)
        self._unsent: queue.Queue[Callable[[], object]] = queue.Queue(MOST_UNSENT)
        if not self.off:
            threading.Thread(target=self._send_forever, name="bus", daemon=True).start()

    def turn_off_if_cluster(self) -> None:
        """Do without a Redis that Celery would only reconnect to for ever."""
        if not self.off and cluster.is_cluster(self._url):
            self.off = True
            log.warning("redis_is_a_cluster", effect="workers poll instead", remedy=cluster.REMEDY)

    def job_queued(self, model: str, job_id: str) -> None:
        """Tell one worker that has the model, and room, that this job is ready to run."""
        self._post(partial(self._send_trimmed, model_queue(model), JOB_QUEUED, job_id))

    def jobs_queued(self, jobs: Iterable[tuple[str, str]]) -> None:
        """Announce the first few jobs of each model, given as (model, job id)."""
        seen: Counter[str] = Counter()
        for model, job_id in jobs:
            seen[model] += 1
            if seen[model] <= MOST_ANNOUNCED:
                self.job_queued(model, job_id)

    def webhooks_due(self) -> None:
        """Have one keeper look at the outbox."""
        self._post(partial(self._send_trimmed, WEBHOOK_QUEUE, SEND_WEBHOOKS))

    def attempt_claimed(self, worker: str, job_id: str, attempt: int) -> None:
        """Send this process, a worker, the task in which it runs an attempt that it has claimed."""
        self._post(partial(self.app.send_task, RUN_ATTEMPT, (job_id, attempt), queue=node_queue_name(worker)))

    def queues_changed(self, process: str) -> None:
        """Have this process begin to wait on the queues that it has just added."""
        self._post(partial(self.app.send_task, QUEUES_CHANGED, queue=node_queue_name(process)))

    def recheck_leases(self, worker: str | None = None) -> None:
        """Have a worker, or all of them, renew now, and so learn of a cancel or a command."""
        destination = [node_name(worker)] if worker else None
        self._post(partial(self.app.control.broadcast, RECHECK_LEASES, destination=destination))

    def look_for_work(self) -> None:
        """Have every worker look at the queue, the full ones too."""
        self._post(partial(self.app.control.broadcast, LOOK_FOR_WORK))

    def _send_trimmed(self, queue_name: str, task: str, *arguments: str) -> None:
        producer: Any
        with self.app.producer_or_acquire() as producer:
            self.app.send_task(task, arguments, queue=queue_name, producer=producer)
            producer.channel.client.ltrim(queue_name, 0, MOST_WAITING - 1)

    def _post(self, send: Callable[[], object]) -> None:
        if not self.off:
            with suppress(queue.Full):
                self._unsent.put_nowait(send)

    def _send_forever(self) -> None:
        working = True
        while True:
            send = self._unsent.get()
            try:
                send()
                working = True
            except Exception as error:  # noqa: BLE001 - the thread's boundary: kombu and redis share no base class
                if working:
                    log.warning("redis_unavailable", cause=type(error).__name__, effect="workers poll instead")
                    self.turn_off_if_cluster()
                else:
                    self._drop_unsent()
                working = False

    def _drop_unsent(self) -> None:
        """Each would wait out a deadline of its own, and polling has already done its work."""
        with suppress(queue.Empty):
            while True:
                self._unsent.get_nowait()
