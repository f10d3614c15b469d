"""Celery over Redis. Every message is only a prompt to look at Postgres, so losing one costs a second at most."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import structlog
from celery import Celery
from celery.worker.control import control_command

from farm.server.settings import NO_REDIS, Settings

WAKE_TASK = "farm.wake"
WEBHOOK_QUEUE = "farm.webhooks"
MOST_PROMPTS = 256
"""In one queue. A busy worker consumes none, so a busy farm would otherwise keep one for every job that it is given."""
log = structlog.get_logger()


def model_queue(model: str) -> str:
    return f"farm.model.{model}"


class Bus:
    """Sends from a thread of its own, so that a slow or absent Redis holds nobody up."""

    def __init__(self, settings: Settings) -> None:
        url = settings.redis_url.get_secret_value()
        self.off = url == NO_REDIS
        broker = "memory://" if self.off else url
        self.app = Celery("farm", set_as_current=False)
        self.app.conf.update(
            # These two, since another program's CELERY_BROKER_URL would win over `broker_url`.
            broker_read_url=broker,
            broker_write_url=broker,
            # Left to itself, kombu checks no certificate.
            broker_use_ssl=url.startswith("rediss:") and {"ssl_cert_reqs": "required"},
            broker_transport_options={
                "socket_timeout": 3,
                "socket_connect_timeout": 1,
                "max_retries": 0,
                "ack_emulation": False,  # it keeps messages under keys that every Celery app on that Redis shares
            },
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            broker_channel_error_retry=True,
            control_exchange="farm",
            task_ignore_result=True,
            task_publish_retry=False,
            worker_prefetch_multiplier=1,
            worker_cancel_long_running_tasks_on_connection_loss=False,
        )
        self._outgoing: queue.Queue[Callable[[], object]] = queue.Queue(1000)
        if not self.off:
            threading.Thread(target=self._send, name="bus", daemon=True).start()

    def wake(self, queue_name: str) -> None:
        """Have one consumer of that queue look for work."""

        def send() -> None:
            producer: Any
            with self.app.producer_or_acquire() as producer:
                self.app.send_task(WAKE_TASK, queue=queue_name, producer=producer)
                producer.channel.client.ltrim(queue_name, 0, MOST_PROMPTS - 1)

        self._post(send)

    def recheck_leases(self, worker: str | None = None) -> None:
        """Have a worker, or all of them, renew now, and so learn of a cancel or a command."""
        destination = [f"farm@{worker}"] if worker else None
        self._post(partial(self.app.control.broadcast, "recheck_leases", destination=destination))

    def look_for_work(self) -> None:
        """Have every worker look at the queue, the busy ones too."""
        self._post(partial(self.app.control.broadcast, "look_for_work"))

    def _post(self, send: Callable[[], object]) -> None:
        with suppress(queue.Full):
            self._outgoing.put_nowait(send)

    def _send(self) -> None:
        working = True
        while True:
            send = self._outgoing.get()
            try:
                send()
                working = True
            except Exception as error:  # noqa: BLE001 - kombu and redis share no base class
                if working:
                    log.warning("redis_unavailable", cause=type(error).__name__, effect="workers poll instead")
                working = False


class Consumer:
    """A Celery worker on a background thread, which leaves signals and the main thread to its process."""

    def __init__(self, bus: Bus, name: str, on_wake: Callable[[], None], on_recheck: Callable[[], None]) -> None:
        def wake() -> None:
            on_wake()

        bus.app.task(name=WAKE_TASK, shared=False)(wake)
        bus.app.set_default()  # the pool's threads look tasks up there
        control_command(name="recheck_leases")(lambda state: on_recheck())
        control_command(name="look_for_work")(lambda state: on_wake())
        # It warns whenever it puts back a prompt that came just after the worker had filled up, which is routine.
        logging.getLogger("kombu.transport.virtual.base").setLevel(logging.ERROR)
        self._wanted: frozenset[str] = frozenset()
        self._off = bus.off
        worker: Any = bus.app.WorkController(
            hostname=f"farm@{name}",
            pool_cls="threads",
            concurrency=1,
            queues=["farm.none"],
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        self._consumer = worker.consumer
        # Called on every connection, so a change that was made while Redis was away takes effect when it is back.
        self._consumer.loop = self._after_applying(self._consumer.loop)
        if not bus.off:
            threading.Thread(target=worker.start, name="celery", daemon=True).start()

    def listen(self, *queues: str) -> None:
        """Consume those queues and no others."""
        if frozenset(queues) != self._wanted and not self._off:
            self._wanted = frozenset(queues)
            self._consumer.call_soon(self._apply)

    def _after_applying(self, loop: Callable[..., None]) -> Callable[..., None]:
        def connected(*arguments: Any) -> None:
            self._apply()
            loop(*arguments)

        return connected

    def _apply(self) -> None:
        consumer, wanted = self._consumer, self._wanted
        if consumer.task_consumer is None:
            return  # not connected
        for current in list(consumer.task_consumer.queues):
            if current.name not in wanted:
                consumer.cancel_task_queue(current.name)
        for name in wanted:
            consumer.add_task_queue(name)
