"""The keeper's process. It keeps no state of its own, so it may be stopped at any moment."""

import os
import resource
import signal
import socket
from typing import NoReturn

import structlog

from farm.server.bus import WEBHOOK_QUEUE, Consumer
from farm.server.keeper.sweeps import Sweeps
from farm.server.services import Services, repeat
from farm.server.webhooks.courier import MOST_IN_FLIGHT, Courier


def run(services: Services) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    # A delivery in flight holds four descriptors. Under the usual limit of 1,024, slow receivers could take them all.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8 * MOST_IN_FLIGHT)), hard))
    courier = Courier(services.settings, services.db, services.bucket)
    sweeps = Sweeps(services)
    repeat(courier.dispatch, 0.5, courier.wake)
    repeat(sweeps.leases, 0.5)
    repeat(sweeps.hopeless_jobs, 0.5)
    repeat(sweeps.budgets, 0.1)
    repeat(sweeps.erasures, 2)
    repeat(sweeps.stages, 0.25)
    repeat(sweeps.batches, 0.5)
    repeat(sweeps.counters, 0.5)
    repeat(sweeps.retention, 2)
    repeat(sweeps.objects, 2)
    repeat(sweeps.invites, 5)
    repeat(sweeps.statistics, 1)
    repeat(sweeps.timings, 600)
    name = f"keeper-{socket.gethostname()}-{os.getpid()}"
    Consumer(services.bus, name, on_wake=courier.wake.set, on_recheck=courier.wake.set).listen(WEBHOOK_QUEUE)
    structlog.get_logger().info("ready")
    while True:
        signal.pause()
