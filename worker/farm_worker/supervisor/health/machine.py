"""Whether this worker could store a job's work: on its scratch disk, and in the bucket."""

import shutil
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import structlog

from farm.server.services import Services, repeat
from farm.server.storage import ledger
from farm.spec.errors import FarmError

CHECK_SECONDS = 1
LEAST_FREE_BYTES = 64 * 2**20
LEAST_FREE_SHARE = 0.05
"""In place of the bytes, on a disk that is too small for them."""
PROBE_BYTES = 2**20
log = structlog.get_logger()


@dataclass(frozen=True)
class Fault:
    cause: str
    since: float
    is_bucket: bool


class MachineHealth:
    """Checks on a thread of its own, by writes of its own, since a job's failure may be that job's doing."""

    def __init__(self, services: Services, spool: Path) -> None:
        self._services = services
        self._spool = spool
        self._suspected = threading.Event()
        self._wake = threading.Event()
        self.fault: Fault | None = None
        repeat(self.check_machine, CHECK_SECONDS, self._wake)

    @property
    def is_fit(self) -> bool:
        return self.fault is None and not self._suspected.is_set()

    def suspect(self) -> None:
        """An attempt met trouble that may be the machine's. No job is taken until that has been checked."""
        self._suspected.set()
        self._wake.set()

    def check_machine(self) -> None:
        in_doubt = not self.is_fit
        if cause := self._disk_fault(by_writing=in_doubt):
            self._note(cause, is_bucket=False)
        elif cause := self._bucket_fault():
            self._note(cause, is_bucket=True)
        elif self.fault:
            self.fault = None
            log.info("taking_jobs_again")
        if in_doubt:
            self._suspected.clear()

    def _note(self, cause: str, *, is_bucket: bool) -> None:
        if self.fault and self.fault.is_bucket == is_bucket:
            self.fault = Fault(cause, self.fault.since, is_bucket)
        else:
            self.fault = Fault(cause, time.monotonic(), is_bucket)
            log.error("taking_no_jobs", cause=cause)

    def _disk_fault(self, *, by_writing: bool) -> str | None:
        try:
            self._spool.mkdir(0o700, parents=True, exist_ok=True)  # a cleaner of temporary files may have removed it
            disk = shutil.disk_usage(self._spool)
            if disk.free < min(LEAST_FREE_BYTES, LEAST_FREE_SHARE * disk.total):
                return "The worker's scratch disk is full. Free some of it, or move TMPDIR."
            if by_writing:
                with tempfile.TemporaryFile(dir=self._spool) as file:
                    file.write(bytes(min(PROBE_BYTES, disk.free // 2)))
        except OSError as error:
            return f"The worker's scratch disk failed: {error.strerror}."
        return None

    def _bucket_fault(self) -> str | None:
        bucket = self._services.bucket
        if outage := bucket.outage:
            self._note(_cut_off(outage.cause), is_bucket=True)  # now, since a silent store takes long to probe
            try:
                ledger.probe(self._services.db, bucket)
            except FarmError as error:
                return _cut_off(error.message)
        return None


def _cut_off(cause: str) -> str:
    return f"The worker can't use the bucket. {cause}"
