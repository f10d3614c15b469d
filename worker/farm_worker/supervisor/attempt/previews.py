"""Shows the newest picture of a render in progress. It has a thread of its own, so a slow store delays only it."""

import threading
from contextlib import suppress
from queue import SimpleQueue

import numpy as np
import structlog
from PIL import Image

from farm.server.db import Tx
from farm.server.jobs import artifacts, records
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.lease import Lease, hold
from farm.server.services import Services
from farm.server.storage import ledger
from farm.spec.errors import FarmError, LeaseLost, Unavailable
from farm_worker.protocol import Workspace
from farm_worker.supervisor.attempt.transfers import Transfers

LONGEST_SIDE = 1024
LINGER_SECONDS = 30
"""A client may just have been given the link to the preview that is replaced."""


def _replace(tx: Tx, lease: Lease, preview: Artifact) -> None:
    hold(tx, lease)
    earlier = artifacts.of(tx, lease.job_id, ["preview"])
    artifacts.drop(tx, lease.job_id, ["preview"])
    for old in earlier:
        ledger.postpone(tx, old.key, LINGER_SECONDS)
    artifacts.add(tx, lease.job_id, [preview])
    records.notify(tx, lease.job_id)


class Previews:
    def __init__(self, services: Services, lease: Lease, workspace: Workspace) -> None:
        self._workspace, self._over = workspace, threading.Event()
        self._transfers = Transfers(services, lease, self._over)
        self._waiting: SimpleQueue[int | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"previews-{lease.job_id}", daemon=True)
        self._log = structlog.get_logger().bind(job=lease.job_id)

    def offer(self, number: int) -> None:
        self._waiting.put(number)
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._over.set()
        self._waiting.put(None)

    def _run(self) -> None:
        while not self._over.is_set() and (number := self._waiting.get()) is not None:
            try:
                if self._waiting.empty():
                    self._show(number)
                self._workspace.preview(number).unlink()
            except (FarmError, OSError) as error:
                if not (self._over.is_set() or isinstance(error, LeaseLost)):
                    self._log.warning("preview_dropped", cause=str(error))
                with suppress(Unavailable):
                    self._transfers.abandon()

    def _show(self, number: int) -> None:
        raw = self._workspace.preview(number)
        pixels = np.load(raw)
        picture = Image.fromarray(pixels.reshape(pixels.shape[-3:]))
        picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        picture.save(path := raw.with_suffix(".jpg"), quality=80)
        self._transfers.write(_replace, self._transfers.upload(path, "preview", 0, {}, "image/jpeg"))
        path.unlink()
