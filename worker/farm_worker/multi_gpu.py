"""What `farm worker --gpus` runs: a worker for each card, restarted if it dies, and drained with this process."""

import ctypes
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import structlog

from farm.server.logs import configure_logs

COUNT_GPUS = "import torch; print(torch.cuda.device_count())"
PR_SET_PDEATHSIG = 1
POLL_SECONDS = 0.2
GAVE_UP = 1
"""The exit status of a worker that can't do its job."""
SETTLED_SECONDS = 120
"""A worker that gives up sooner than this has a fault in its settings or its card, and is left down."""
log = structlog.get_logger()


@dataclass(frozen=True)
class Child:
    gpu: str
    process: subprocess.Popen[bytes]
    started_at: float


def run(choice: str) -> int:
    """Keep the workers running until a signal comes or all have given up. Returns the exit status.

    `choice` is "all", or GPU numbers with commas. A GPU gets a worker for each time that it is named.
    """
    gpus = _all_gpus() if choice == "all" else choice.split(",")
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    children = [_start(gpu) for gpu in gpus]
    while children and not stopping.is_set():
        time.sleep(POLL_SECONDS)
        for child in list(children):
            status = child.process.poll()
            if status is None or stopping.is_set():
                continue
            restart = status != GAVE_UP or time.monotonic() - child.started_at > SETTLED_SECONDS
            log.error("worker_exited", gpu=child.gpu, status=status, restarting=restart)
            children.remove(child)
            if restart:
                children.append(_start(child.gpu))
    for child in children:
        child.process.terminate()
    for child in children:
        child.process.wait()
    return 0 if children else 1


def _all_gpus() -> list[str]:
    """With no GPU, one worker runs on the CPU."""
    count = int(subprocess.check_output([sys.executable, "-P", "-c", COUNT_GPUS]))
    return [str(gpu) for gpu in range(max(1, count))]


def _start(gpu: str) -> Child:
    def drain_if_orphaned() -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)

    command = [sys.executable, "-P", "-m", "farm_worker", gpu]
    return Child(gpu, subprocess.Popen(command, preexec_fn=drain_if_orphaned), time.monotonic())


if __name__ == "__main__":
    configure_logs("worker")
    sys.exit(run(sys.argv[1]))
