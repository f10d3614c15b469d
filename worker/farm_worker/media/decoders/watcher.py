"""Runs one task in a decoder process, and kills it when it passes a limit or is no longer wanted."""

import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from farm.spec.errors import FarmError, InvalidRequest

MEMORY_CHECK_SECONDS = 0.01
ORPHAN_GRACE_SECONDS = 5
NICENESS = 10
"""One account's heavy input must not take the CPU from the engine, which has other accounts' jobs."""


@dataclass(frozen=True)
class Limits:
    seconds: float = 300
    memory_mb: int = 1536
    """Resident memory. A cap on address space would make codecs fail as if the file were damaged."""


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    error: Exception | None = None


class DecoderFailed(InvalidRequest):
    """A file made its decoder crash, or pass a limit."""


def watch(supervisor: Connection) -> None:
    """Receive a task and its limits, and answer with an `Outcome` once the decoder is dead."""
    with suppress(EOFError, ConnectionError):  # the supervisor no longer waits
        task, limits = supervisor.recv()
        results, result_sender = multiprocessing.Pipe(duplex=False)
        decoder = multiprocessing.get_context("fork").Process(
            target=_decode, args=(task, limits, result_sender, supervisor)
        )
        decoder.start()
        result_sender.close()
        try:
            outcome = _await_outcome(decoder, limits, results, supervisor)
        finally:
            decoder.kill()
            decoder.join()
        supervisor.send(outcome)


def _decode(task: Callable[[], Any], limits: Limits, results: Connection, supervisor: Connection) -> None:
    supervisor.close()
    os.nice(NICENESS)
    signal.alarm(math.ceil(limits.seconds) + ORPHAN_GRACE_SECONDS)  # in case the watcher is killed
    with suppress(OSError):  # if the machine runs out of memory, it should spare the engine
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        outcome = Outcome(value=task())
    except (FarmError, OSError) as error:
        outcome = Outcome(error=error)
    except MemoryError:
        outcome = _out_of_memory(limits)
    results.send(outcome)


def _await_outcome(decoder: BaseProcess, limits: Limits, results: Connection, supervisor: Connection) -> Outcome:
    deadline = time.monotonic() + limits.seconds
    process = psutil.Process(decoder.pid)
    while not (ready := wait([results, supervisor], MEMORY_CHECK_SECONDS)):
        if process.memory_info().rss > limits.memory_mb * 2**20:
            return _out_of_memory(limits)
        if time.monotonic() > deadline:
            return _failed(f"Reading it took longer than the limit of {limits.seconds:g} s.")
    if supervisor in ready:  # it has hung up
        return Outcome(error=ChildProcessError("The decoder was no longer wanted."))
    try:
        outcome: Outcome = results.recv()
    except EOFError:
        decoder.join()
        return _died(decoder.exitcode or 0)
    return outcome


def _died(exit_code: int) -> Outcome:
    if exit_code == -signal.SIGKILL:  # no file does that, so the job is worth another attempt
        return Outcome(error=ChildProcessError("A decoder was killed. The worker may be short of memory."))
    cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"
    return _failed(f"Its decoder crashed ({cause}).")


def _out_of_memory(limits: Limits) -> Outcome:
    return _failed(f"Reading it needs more than the limit of {limits.memory_mb} MiB of memory.")


def _failed(cause: str) -> Outcome:
    return Outcome(error=DecoderFailed(f"{cause} Save it again, smaller or in another format."))
