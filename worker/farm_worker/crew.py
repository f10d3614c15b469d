"""What `farm worker --gpus` runs: a worker for each card, restarted if it dies, and drained with this process."""

import ctypes
import signal
import subprocess
import sys
import threading
import time

import structlog

from farm.server.logs import configure_logs

COUNT = "import torch; print(torch.cuda.device_count())"
PR_SET_PDEATHSIG = 1
SETTLED_SECONDS = 120
"""A worker that gives up sooner than this has a fault in its settings or its card, and is left down."""
log = structlog.get_logger()


def _start(gpu: str) -> tuple[subprocess.Popen[bytes], float]:
    def drain_if_orphaned() -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)

    command = [sys.executable, "-P", "-m", "farm_worker", gpu]
    return subprocess.Popen(command, preexec_fn=drain_if_orphaned), time.monotonic()


def run(choice: str) -> int:
    gpus = choice.split(",")
    if choice == "all":  # with no GPU, one worker on the CPU
        gpus = list(map(str, range(max(1, int(subprocess.check_output([sys.executable, "-P", "-c", COUNT]))))))
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    crew = {gpu: _start(gpu) for gpu in gpus}
    while crew and not stopping.is_set():
        time.sleep(0.2)
        for gpu, (process, started) in list(crew.items()):
            if (status := process.poll()) is not None and not stopping.is_set():
                again = status != 1 or time.monotonic() - started > SETTLED_SECONDS
                log.error("worker_exited", gpu=gpu, status=status, restarting=again)
                del crew[gpu]
                if again:
                    crew[gpu] = _start(gpu)
    for process, _ in crew.values():
        process.terminate()
    for process, _ in crew.values():
        process.wait()
    return 0 if crew else 1


if __name__ == "__main__":
    configure_logs("worker")
    sys.exit(run(sys.argv[1]))
