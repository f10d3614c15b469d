"""Whatever happens to one rank, the others get one error, and go on."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch

from farm_worker.speed.sequence import links
from farm_worker.speed.sequence.errors import SplitFailed
from farm_worker.speed.sequence.group import Group
from farm_worker.speed.sequence.launcher import Split
from farm_worker.speed.sequence.transports import Trade
from farm_worker.speed.verifying.trials import distance
from tests.support import split_calls
from tests.support.split_calls import CPU, LOSSLESS, PATIENCE_SECONDS, form, on_threads

BRIEF_SECONDS = 0.2
OTHER_RANK = f"""
import pathlib, signal, sys, torch
from farm_worker.speed.sequence.group import Group
for name in ("frozen", "killed"):
    group = Group(pathlib.Path(sys.argv[1], name), 1, 2, torch.device("cpu"), {PATIENCE_SECONDS})
    group.share(None)
    signal.raise_signal(signal.SIGSTOP if name == "frozen" else signal.SIGKILL)
"""


def one_byte_each():
    return [Trade(torch.zeros(2, dtype=torch.uint8), [1, 1], torch.zeros(2, dtype=torch.uint8), [1, 1])]


def test_a_group_whose_ranks_dont_all_come_fails(tmp_path):
    with pytest.raises(SplitFailed, match="didn't all arrive"):
        Group(tmp_path, 0, 2, CPU, patience=BRIEF_SECONDS)


def test_a_group_is_on_loopback_only_and_leaves_nothing_open(tmp_path):
    process = psutil.Process()
    before = set(process.net_connections("all"))
    groups = form(tmp_path / "group", 3)
    assert {end.laddr.ip for end in set(process.net_connections()) - before} == {"127.0.0.1"}
    assert not torch.distributed.is_initialized()
    for group in groups:
        group.close()
    assert set(process.net_connections("all")) <= before


def test_a_silent_rank_closes_the_group_for_all(tmp_path):
    groups = form(tmp_path / "group", 3)
    groups[0].patience = BRIEF_SECONDS
    with pytest.raises(SplitFailed, match="was silent"):
        groups[0].share(None)
    assert not groups[0].is_open
    with pytest.raises(SplitFailed, match="was silent"):
        groups[1].share(None)  # it doesn't wait for the third rank


def test_a_busy_rank_is_waited_for_however_long_it_reads_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(links, "BEAT_SECONDS", 0.0005)
    groups = form(tmp_path / "group", 2)
    beats = threading.Semaphore(0)
    look = groups[1]._links._peers_with
    monkeypatch.setattr(
        groups[1]._links, "_peers_with", lambda *args, **kwargs: beats.release() or look(*args, **kwargs)
    )
    with groups[1].busy():
        for _ in range(400):  # more than a socket holds
            beats.acquire()
    assert [future.result() for future in on_threads(lambda rank: groups[rank].share(rank), 2)] == [[0, 1]] * 2


def test_another_thread_can_end_a_wait(tmp_path):
    groups = form(tmp_path / "group", 2)
    waiting = threading.Event()
    groups[0]._links._on_wait = waiting.set

    def wait_or_close(thread):
        if thread == 0:
            return groups[0].share(None)
        waiting.wait()
        return groups[0].close()

    assert isinstance(on_threads(wait_or_close, 2)[0].exception(), SplitFailed)


@pytest.mark.slow
def test_a_process_that_freezes_or_dies_inside_a_trade_costs_one_error(tmp_path):
    with subprocess.Popen([sys.executable, "-c", OTHER_RANK, tmp_path]) as other:
        try:
            for name, patience in (("frozen", BRIEF_SECONDS), ("killed", PATIENCE_SECONDS)):
                group = Group(tmp_path / name, 0, 2, CPU, PATIENCE_SECONDS)
                group.share(None)
                os.waitid(os.P_PID, other.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                group.patience = patience
                with pytest.raises(SplitFailed, match="lost the others"):
                    group.trade(one_byte_each())
                other.send_signal(signal.SIGCONT)
        finally:
            other.kill()


def test_an_error_on_one_rank_reaches_all_and_the_owner_then_runs_the_call(ranks_of):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    ranks, call = ranks_of(split_calls.wan)
    wanted = ranks.unsplit(call)
    ranks.models[2].blocks[1].register_forward_pre_hook(run_out_of_memory)
    for future in ranks.launch(call, ranks.owner.plan_split(call, 3)):
        assert isinstance(future.exception(), SplitFailed)
        assert "Rank 2 failed. OutOfMemoryError: no room" in future.exception().message
    assert distance(ranks.unsplit(call), wanted) == 0
    assert ranks.verdicts == []


def test_a_rank_that_runs_a_block_twice_spoils_no_result(ranks_of):
    """A streamed block does, if the copy that it had was in the wrong form."""
    ranks, call = ranks_of(split_calls.wan)
    block = ranks.models[1].blocks[0]
    once = block.forward
    block.forward = lambda *args: [once(*args), once(*args)][1]
    for future in ranks.launch(call, Split(LOSSLESS, 2)):
        assert "out of step" in future.exception().message
