"""Lets a benchmark force sparse attention's density in the farm's engine, by a signal."""

import signal
import sys


def force_density(*_):
    from bench.speed.sparse import forced_density

    forced_density().start()


if "farm_worker.engine" in sys.orig_argv:
    signal.signal(signal.SIGUSR1, force_density)
