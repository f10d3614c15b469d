"""A decoder that hangs, crashes or swells costs only its own task, and never outlives its caller."""

import os
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import psutil
import pytest

from farm.spec.errors import InvalidRequest
from farm_worker.media.decoders.pool import DecoderPool
from farm_worker.media.decoders.watcher import Limits
from tests.support.harness import until

pytestmark = pytest.mark.slow

HANGING_SUPERVISOR = """
import functools, re
from farm_worker.media.decoders.pool import DECODERS
holds_the_gil = functools.partial(re.match, "(a*)*b", "a" * 99)
DECODERS.run(holds_the_gil, 0, lambda: None)
"""


@pytest.fixture(scope="module")
def run():
    pool = DecoderPool(Limits(memory_mb=200))
    yield partial(pool.run, account=0, check=lambda: None)
    pool.close()


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (partial(signal.raise_signal, signal.SIGSEGV), r"crashed \(Segmentation fault\)"),
        (partial(divmod, 1, 0), r"crashed \(exit status 1\)"),
        (partial(np.ones, 2**30, np.uint8), "more than the limit of 200 MiB"),
        (partial(np.ones, 2**60, np.uint8), "more than the limit of 200 MiB"),
    ],
)
def test_a_failing_decoder_names_the_cause_and_the_next_one_works(run, task, cause):
    with pytest.raises(InvalidRequest, match=cause):
        run(task)
    assert run(partial(abs, -3)) == 3


def test_each_task_has_a_process_of_its_own_which_is_gone_afterwards(run):
    first = run(os.getpid)
    assert not psutil.pid_exists(first)
    assert run(os.getpid) not in (first, os.getpid())


def test_a_decoder_that_is_killed_from_outside_is_not_the_files_fault(run):
    with pytest.raises(ChildProcessError):
        run(partial(signal.raise_signal, signal.SIGKILL))


def test_the_signal_that_stops_a_worker_is_left_to_its_supervisor(run):
    assert run(partial(signal.raise_signal, signal.SIGTERM)) is None


def is_over(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_fork_server_that_died_is_replaced(run):
    server = psutil.Process(run(partial(os.getsid, 0)))
    server.kill()
    until(lambda: is_over(server))
    assert run(partial(os.getsid, 0)) != server.pid


def test_decoders_die_with_their_supervisor():
    supervisor = subprocess.Popen([sys.executable, "-c", HANGING_SUPERVISOR])
    descendants = partial(psutil.Process(supervisor.pid).children, recursive=True)
    try:
        until(lambda: len(descendants()) == 3)
        family = descendants()
    finally:
        supervisor.kill()
        supervisor.wait()
    until(lambda: all(map(is_over, family)))
