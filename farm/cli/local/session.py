"""One command's use of the local farm: joining it if it is up, and running it for the duration if it isn't."""

import fcntl
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from farm.cli.local.folder import Folder

Joining = dict[str, str]


def interrupt_on_signals(say: Callable[[str], None]) -> None:
    """Ctrl-C, SIGTERM and a closed terminal raise KeyboardInterrupt, once: a second must not cut clean-up short."""
    endings = [signal.SIGINT, signal.SIGTERM]
    endings += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # unless under nohup

    def interrupt(*_: object) -> None:
        for number in endings:
            signal.signal(number, lambda *_: say("Stopping; this takes a few seconds."))
        raise KeyboardInterrupt

    for number in endings:
        signal.signal(number, interrupt)


@contextmanager
def join_or_run(
    folder: Folder, run: Callable[[], AbstractContextManager[Joining]], shareable: bool
) -> Iterator[tuple[Joining, bool]]:
    """The settings, and whether this command runs the farm. Others join only a `shareable` one; else they wait."""
    with folder.lock_file("guests") as guests:
        while True:
            fcntl.flock(guests, fcntl.LOCK_SH)
            with folder.own() as owned:
                if owned:
                    fcntl.flock(guests, fcntl.LOCK_SH if shareable else fcntl.LOCK_EX)
                    with run() as settings:
                        try:
                            yield settings, True
                        finally:
                            fcntl.flock(guests, fcntl.LOCK_EX)  # let the commands that joined finish
                    return
            if joined := folder.read_env():
                yield joined, False
                return
            fcntl.flock(guests, fcntl.LOCK_UN)
            time.sleep(0.1)  # its owner is starting or stopping it
