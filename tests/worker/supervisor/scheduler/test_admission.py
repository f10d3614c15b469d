"""Which of a worker's attempts enter its engine, with the engine and the attempts played by mocks."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from farm.server.jobs.claim import Claim
from farm.server.jobs.lease import Lease
from farm.server.queue.rank import Rank
from farm.spec.job import Metrics, Progress
from farm.spec.memory_mode import MemoryMode
from farm_worker.protocol import Ended, Promote, Rendered, Start, Stepped, Stop
from farm_worker.sharing import Sharing
from farm_worker.supervisor.scheduler import admission, attempt_state, backlog, gpu_meter
from farm_worker.supervisor.scheduler.fair_share import FairShare

LAST_STEP = 9


class Worker:
    def __init__(self, monkeypatch):
        self.now = 0
        for module in (admission, attempt_state, gpu_meter):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.engine = Mock(loading=None, mid_load=False, helping=None)
        self.shares = FairShare(turn_seconds=10)
        self.admission = admission.Admission(self.engine, self.shares)
        self._sharing = {}

    def claim(self, name, account=1, sharing=Sharing.STACKS_CALLS, resumes=True, preempting=False):
        claim = Claim(Lease(name, 1), "demo", {}, "shape", MemoryMode.NONE, Rank(account, 0, 10), seq=1)
        attempt = Mock(attempt_id=name, claim=claim, latest=None)
        attempt.model.card.abilities.resumes = resumes
        self._sharing[name] = sharing
        self.admission.add(attempt, sharing, preempting=preempting)
        return attempt

    def fetched(self, name):
        self.admission.on_start_request(Start(name, None, MemoryMode.NONE, None, range(1)))
        self.admission.admit()

    def arrive(self, name, **details):
        attempt = self.claim(name, **details)
        self.fetched(name)
        return attempt

    def step(self, name, step=1, batch_size=1, after=0):
        self.now += after
        progress = Progress(step=step, total_steps=LAST_STEP)
        self.admission.on_report(Stepped(name, progress, Metrics(), batch_size, self._sharing[name]))
        self.admission.admit()

    def leave(self, name):
        self.admission.on_left(name)
        self.admission.admit()

    def started(self):
        """Each job that entered the engine, with its precedence."""
        return {call.args[0].attempt_id: call.args[0].precedence for call in self.engine.start.call_args_list}

    def paused(self):
        return [job.attempt_id for job in self.admission.paused()]


@pytest.fixture
def worker(monkeypatch):
    return Worker(monkeypatch)


def test_the_next_job_enters_during_the_last_decode_and_not_before(worker):
    worker.arrive("first")
    worker.arrive("next")
    worker.step("first")
    assert list(worker.started()) == ["first"]
    worker.step("first", step=LAST_STEP)
    assert list(worker.started()) == ["first", "next"]


def test_a_job_that_is_stopped_before_it_enters_never_reaches_the_engine(worker):
    worker.arrive("first")
    canceled = worker.arrive("canceled")
    worker.admission.on_stop_request(Stop("canceled"))
    worker.leave("first")
    assert list(worker.started()) == ["first"]
    canceled.deliver.assert_called_once_with(Ended("canceled", "stopped"))


def test_a_preempted_job_pauses_in_place_pays_nothing_and_can_be_resumed(worker):
    long_job = worker.arrive("long")
    worker.arrive("clip", account=2, preempting=True)
    worker.step("clip", after=6)
    assert worker.started() == {"long": 0, "clip": 1}
    assert worker.paused() == ["long"]
    assert worker.shares.owes(2, 1)

    worker.admission.resume("long")
    worker.step("long", after=1)
    worker.engine.send.assert_called_once_with(Promote("long", 2))
    assert worker.paused() == ["clip"]
    assert long_job.deliver.call_args.args[0].metrics.gpu_seconds == 1
    assert not long_job.stop.called


def test_a_job_that_must_be_alone_leaves_before_a_preempting_one_enters(worker):
    alone = worker.arrive("alone", sharing=Sharing.ALONE)
    worker.arrive("urgent", preempting=True)
    assert list(worker.started()) == ["alone"]
    assert alone.stop.called
    worker.leave("alone")
    assert list(worker.started()) == ["alone", "urgent"]


def test_a_job_that_can_neither_pause_nor_resume_gives_way_only_at_a_window(worker):
    rigid = worker.arrive("rigid", sharing=Sharing.ALONE, resumes=False)
    assert not worker.admission.work().can_resume
    worker.arrive("urgent", preempting=True)
    assert not rigid.stop.called
    worker.admission.on_report(Rendered("rigid", 0))
    worker.admission.admit()
    assert rigid.stop.called


def test_a_job_whose_input_was_slow_waits_for_a_turn(worker):
    worker.claim("slow", account=2)
    worker.now += attempt_state.FETCH_SECONDS + 1
    assert worker.admission.work() is None
    worker.arrive("long")
    worker.fetched("slow")
    assert worker.paused() == ["slow"]
    worker.admission.resume("slow")
    worker.admission.admit()
    assert worker.started() == {"long": 0, "slow": 1}


def test_slow_inputs_or_outputs_stop_a_worker_from_taking_their_own_accounts_jobs_only(worker):
    for number in range(backlog.MOST_SLOW + 1):
        worker.claim(f"fetching-{number}", account=7)
    worker.claim("fetching", account=8)
    worker.now += attempt_state.FETCH_SECONDS + 1
    for number in range(backlog.MOST_PUBLISHING):
        worker.arrive(f"publishing-{number}", account=9)
        worker.leave(f"publishing-{number}")
    assert worker.admission.backlog().stalled_accounts == {7, 9}
    assert not worker.admission.backlog().is_full


def test_batched_jobs_share_the_time_and_a_whole_batch_may_be_publishing(worker):
    worker.arrive("0")
    worker.step("0", batch_size=16)
    attempts = [worker.arrive(str(number)) for number in range(1, 16)]
    worker.step("1", batch_size=16, after=8)
    assert worker.admission.work().room == 0
    assert attempts[0].deliver.call_args.args[0].metrics.gpu_seconds == 0.5
    for name in worker.started():
        worker.leave(name)
    assert worker.admission.work() is None
    assert not worker.admission.backlog().stalled_accounts


def test_a_crash_is_not_laid_on_a_job_that_was_paused(worker):
    paused = worker.arrive("paused")
    crashing = worker.arrive("crashing", account=2, preempting=True)
    worker.admission.on_death("It died.")
    assert paused.deliver.call_args.args[0].how == "stopped"
    assert crashing.deliver.call_args.args[0].how == "crashed"
    assert worker.shares.owes(2, 1)


def test_a_jobs_cost_rises_during_a_long_call(worker):
    attempt = worker.arrive("slow")
    worker.step("slow", after=100)
    attempt.latest = attempt.deliver.call_args.args[0]
    for seconds, shown in ((1, 100), (9, 110)):
        worker.now += seconds
        worker.admission.admit()
        assert attempt.deliver.call_args.args[0].metrics.gpu_seconds == shown
