"""Who helps with whose job: supervisors on one board and one database, with lists in place of their engines."""

import itertools
import os
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.server.jobs import helping, split
from farm.server.jobs.claim import Claim
from farm.server.jobs.lease import Lease
from farm.server.queue.rank import Rank
from farm.server.services import Services
from farm.spec.job import Metrics, Progress
from farm.spec.memory_mode import MemoryMode
from farm_worker.protocol import (
    Hello,
    Help,
    HelpEnded,
    HelpWanted,
    Holding,
    LimitHelpers,
    Loaded,
    Start,
    Stepped,
    StopHelping,
)
from farm_worker.sharing import Sharing
from farm_worker.supervisor import engine_client
from farm_worker.supervisor.health.models import ModelHealth
from farm_worker.supervisor.health.spool import LONGEST_SOCKET_PATH, engine_socket
from farm_worker.supervisor.helping import board, defaults, offerer, requester
from farm_worker.supervisor.scheduler.admission import Admission
from farm_worker.supervisor.scheduler.catalogue import Catalogue
from farm_worker.supervisor.scheduler.fair_share import FairShare
from tests.support.fake_worker import FakeWorker

GPU = Hello("H100", 80_000)
LOAD_SECONDS = 10


class Host:
    def __init__(self, site, folder, monkeypatch):
        self.now = 1000
        for module in (offerer, requester):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(engine_client, "EngineProcess", lambda *_: Mock())
        monkeypatch.setattr(engine_client, "ModelFetcher", lambda *_: Mock(names=list, is_fetching=lambda _: False))
        self.site = site
        self.fake = FakeWorker(site)
        self.board = board.Board(folder / "board")
        self.numbers = itertools.count()

    def worker(self, **details):
        return Worker(self, f"worker-{next(self.numbers)}", **details)


class Worker:
    def __init__(self, host, name, *, warm=True, hello=GPU, only=(), **settings):
        self.host = host
        self.name = name
        services = Services(host.site.settings_with(**settings), host.site.db, None, None, None)
        self.health = ModelHealth(wait_seconds=1000)
        self.engine = engine_client.EngineClient(services, None, None, self.health)
        self.engine.on_report(hello)
        catalogue = Catalogue(only, self.health)
        host.fake.do(catalogue.refresh, hello.gpu_memory_mb)
        self.config = catalogue.configs["demo"]
        self.admission = Admission(self.engine, FairShare(turn_seconds=10))
        self.socket = host.board.path.parent / name
        self.requester = requester.HelpRequester(services, name, self.engine, self.admission, host.board, self.socket)
        self.offerer = offerer.HelpOfferer(services, name, self.engine, catalogue, self.health, host.board)
        if warm:
            self.finish_loading()

    def finish_loading(self):
        self.engine.on_report(Holding({"demo": "device"}, 0))
        self.engine.on_report(Loaded(self.config, self.config.card, LOAD_SECONDS))

    def render(self, lease=None, parts=1, gpus=None):
        """Let an attempt into the engine; by default, a new job's."""
        if lease is None:
            self.host.fake.submit()
            lease = self.host.fake.claim(worker=self.name)
        claim = Claim(lease, "demo", {"gpus": gpus}, "shape", MemoryMode.NONE, Rank(1, 0, 10), 1, parts)
        attempt_id = f"{lease.job_id}-{lease.attempt}"
        self.attempt = Mock(attempt_id=attempt_id, claim=claim, model=self.engine.models.by_name()["demo"], latest=None)
        self.admission.add(self.attempt, Sharing.TAKES_TURNS, preempting=False)
        start = Start(attempt_id, None, MemoryMode.NONE, None, range(1))
        self.admission.on_start_request(self.requester.with_limit(start))
        self.engine.start = self.engine.send
        self.admission.admit()
        return self

    def want(self, wanted, joined=0, seconds_left=100):
        self.attempt.latest = Mock(progress=Progress(eta_seconds=seconds_left))
        self.requester.on_help_wanted(HelpWanted(self.attempt.attempt_id, wanted, joined, call_seconds=1))
        self.requester.update()
        return self

    def sent(self):
        """What the engine has been told since the last look."""
        commands = [call.args[0] for call in self.engine.process.send.call_args_list]
        self.engine.process.send.reset_mock()
        return commands

    def look(self, is_free=True):
        self.offerer.update(is_free=is_free)
        return self.sent()

    def helps(self, other):
        """Look at the board, and say whether that sent the engine to the other worker's job."""
        told = [(type(command), command.socket, command.attempt_id) for command in self.look()]
        return told == [(Help, other.socket, other.attempt.attempt_id)]

    def end_help(self, lasting=False):
        self.offerer.on_help_ended(HelpEnded(self.engine.helping.attempt_id, "It ended.", lasting))


@pytest.fixture
def host(api_only, tmp_path, monkeypatch):
    return Host(api_only, tmp_path, monkeypatch)


def test_an_idle_worker_joins_a_job_that_wants_help_and_leaves_for_its_own(host):
    busy = host.worker().render()
    idle = host.worker()
    assert idle.look() == []
    busy.want(1)
    assert idle.look(is_free=False) == []
    assert idle.helps(busy)
    busy.want(1, joined=1)
    assert idle.look() == host.worker().look() == []

    assert idle.look(is_free=False) == [StopHelping()]
    assert idle.look(is_free=False) == []
    idle.end_help()
    assert idle.helps(busy.want(1))


def test_a_notice_goes_with_its_job_and_a_frozen_workers_is_ignored(host):
    busy = host.worker().render().want(1)
    idle = host.worker()
    assert idle.helps(busy)
    [notice] = host.board.path.glob("*/notice.json")
    os.utime(notice, (0, time.time() - board.STALE_SECONDS))
    assert idle.look() == [StopHelping()]

    busy.admission.on_left(busy.attempt.attempt_id)
    busy.requester.update()
    assert list(host.board.path.iterdir()) == []


def test_what_a_killed_worker_left_on_the_board_is_removed_in_time(host):
    host.worker().render().want(1)
    [folder] = host.board.path.iterdir()
    os.utime(folder, (0, 0))
    assert host.board.read() == []
    assert not folder.exists()


def test_a_worker_helps_only_with_what_it_may_run_and_would_round_alike(host):
    busy = host.worker().render().want(8)
    quarantined = host.worker()
    quarantined.health.self_test_failed(quarantined.config, "It came out as NaN.")
    for worker in (host.worker(only=["sdxl"]), host.worker(hello=Hello("A100", 80_000)), quarantined):
        assert worker.look() == []
    assert host.worker(only=["demo"]).helps(busy)


def test_a_job_of_another_farm_or_another_version_of_the_model_gets_no_help(host):
    host.worker().render(Lease("job_elsewhere", 1)).want(1)
    outdated = host.worker().render()
    outdated.attempt.model = replace(outdated.attempt.model, config=Mock(version=outdated.config.version - 1))
    outdated.want(1)
    assert len(host.board.read()) == 2
    assert host.worker().look() == []


def test_a_board_that_others_can_enter_is_not_used(host):
    busy = host.worker().render().want(1)
    host.board.path.chmod(0o777)
    assert host.worker().look() == []
    busy.want(2)
    assert "only this user may enter" in busy.engine.notes[-1]


def test_a_model_is_loaded_only_if_that_pays_and_by_no_more_workers_than_are_wanted(host):
    busy = host.worker().render().want(2, seconds_left=2 * LOAD_SECONDS)
    cold = [host.worker(warm=False) for _ in range(4)]

    def loading():
        for worker in cold:
            worker.look()
        return [worker.engine.loading is not None for worker in cold]

    assert not any(loading())
    host.now += board.REPOST_SECONDS
    busy.want(2, seconds_left=4 * LOAD_SECONDS)
    assert loading() == loading() == [True, True, False, False]
    cold[1].finish_loading()
    assert cold[1].helps(busy)


def test_with_split_seconds_0_a_model_is_loaded_for_any_job(host):
    host.worker().render().want(1, seconds_left=0)
    cold = host.worker(warm=False, split_seconds=0)
    cold.look()
    assert cold.engine.loading.config.name == "demo"


def test_after_a_failure_it_waits_longer_each_time_and_after_a_lasting_one_stays_away(host):
    busy = host.worker().render().want(1)
    idle = host.worker()
    assert idle.helps(busy)
    for wait in (offerer.FIRST_WAIT, 2 * offerer.FIRST_WAIT):
        idle.end_help()
        host.now += 0.9 * wait
        assert idle.look() == []
        host.now += 0.2 * wait
        assert idle.helps(busy)
    idle.end_help(lasting=True)
    host.now += 3600
    assert idle.look() == []


def test_a_job_that_may_have_crashed_the_engine_gets_no_more_help_from_it(host):
    busy = host.worker().render().want(1)
    idle = host.worker()
    assert idle.helps(busy)
    idle.offerer.on_death()
    idle.engine.on_death("It crashed.", restart=True)
    idle.engine.on_report(GPU)
    idle.finish_loading()
    assert idle.look() == []


def test_helpers_move_until_two_jobs_have_about_as_many(host):
    first = host.worker().render().want(7)
    idle = [host.worker() for _ in range(5)]
    assert all(worker.helps(first) for worker in idle)
    first.want(7, joined=5)
    second = host.worker().render().want(7)

    def count(busy):
        return sum(worker.engine.helping.attempt_id == busy.attempt.attempt_id for worker in idle)

    for _ in range(3):
        for worker in [worker for worker in reversed(idle) if worker.look() == [StopHelping()]]:
            worker.end_help()
            worker.look()
        first.want(7, joined=count(first))
        second.want(7, joined=count(second))
    assert sorted([count(first), count(second)]) == [2, 3]


def test_a_part_gets_the_gpus_that_a_finished_one_leaves(host):
    host.fake.submit(n=2, gpus=3)
    leases = [host.fake.claim(worker=name) for name in "ab"]
    workers = [host.worker().render(lease, parts=2, gpus=3) for lease in leases]
    assert [worker.sent()[0].max_helpers for worker in workers] == [1, 0]
    host.fake.do(split.finish_part, leases[0], Metrics())
    workers[1].requester.update()
    assert workers[1].sent() == [LimitHelpers(workers[1].attempt.attempt_id, 2)]


@given(st.data(), st.integers(1, 8), st.integers(0, 12))
def test_parts_and_helpers_keep_to_the_cap_however_old_each_parts_news_is(data, parts, spare_gpus):
    gpus = parts + spare_gpus
    order = data.draw(st.permutations(range(parts)))
    finished = data.draw(st.integers(0, parts - 1))
    running = order[finished:]
    known = {part: order[data.draw(st.integers(0, finished)) :] for part in running}
    assert sum(1 + helping.helpers_allowed(gpus, part, known[part]) for part in running) <= gpus
    assert sum(1 + helping.helpers_allowed(gpus, part, running) for part in running) == gpus


@pytest.mark.parametrize(
    ("threads", "split_seconds", "gpu_mb", "most"),
    [("", None, 0, 0), ("8", None, 0, 0), ("4", None, 0, 1), ("1", None, 0, 7), ("", 0, 0, None), ("", None, 1, None)],
)
def test_cpu_workers_help_by_default_only_with_cores_of_their_own(monkeypatch, threads, split_seconds, gpu_mb, most):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert defaults.most_helpers(SimpleNamespace(split_seconds=split_seconds), gpu_mb) == most


def test_helpers_time_is_charged_to_the_job(host):
    busy = host.worker().render()
    report = Stepped(busy.attempt.attempt_id, Progress(), Metrics(helper_seconds=500), 1, Sharing.TAKES_TURNS)
    busy.admission.on_report(report)
    assert busy.attempt.deliver.call_args.args[0].metrics.gpu_seconds >= 500


def test_the_engines_socket_is_private_and_short_however_long_the_spools_path(tmp_path):
    with engine_socket(tmp_path / ("x" * LONGEST_SOCKET_PATH)) as socket:
        assert len(bytes(socket)) < LONGEST_SOCKET_PATH
        assert socket.parent.stat().st_mode & 0o777 == 0o700
    assert not socket.parent.exists()
