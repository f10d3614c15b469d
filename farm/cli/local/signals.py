"""Lets a command that has started servers stop them in order, whichever signal ends it."""

import signal
from collections.abc import Callable


def interrupt_on_signals(say: Callable[[str], None]) -> None:
    """Have Ctrl-C, SIGTERM and a closed terminal raise KeyboardInterrupt.

    They raise it once only, since a second signal must not cut the clean-up short.
    """
    stop_signals = [signal.SIGINT, signal.SIGTERM]
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    if not under_nohup:
        stop_signals.append(signal.SIGHUP)

    def ask_for_patience(*_: object) -> None:
        say("Stopping; this takes a few seconds.")

    def interrupt(*_: object) -> None:
        for number in stop_signals:
            signal.signal(number, ask_for_patience)
        raise KeyboardInterrupt

    for number in stop_signals:
        signal.signal(number, interrupt)
