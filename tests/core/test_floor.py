"""Which of a worker's attempts enter its engine, with the engine and the attempts played by mocks."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from farm.server.jobs.lease import Lease
from farm.server.queue.claim import Claim
from farm.spec.job import Metrics, Progress
from farm.spec.memory_mode import MemoryMode
from farm_worker.protocol import Ended, Start, Stepped, Stop
from farm_worker.supervisor import floor as floors


class Scene:
    def __init__(self, monkeypatch):
        self.engine, self.now = Mock(loading=None, mid_load=False), 0
        monkeypatch.setattr(floors, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.floor = floors.Floor(self.engine)

    def arrive(self, attempt_id, priority=0, thrift=MemoryMode.NONE, resumes=True):
        claim = Claim(Lease(attempt_id, 1), "demo", {"quality": "lossless"}, "shape", thrift, priority, 1)
        attempt = Mock(attempt_id=attempt_id, claim=claim, latest=None)
        attempt.model.card.abilities = SimpleNamespace(interleaves=True, resumes=resumes)
        self.floor.add(attempt)
        self.floor.on_request(Start(attempt_id, None, thrift, None, 0, priority))
        self.floor.tend()
        return attempt

    def step(self, attempt_id, step=1, batch_size=1, after=0):
        self.now += after
        self.floor.on_report(Stepped(attempt_id, Progress(step=step, total_steps=9), Metrics(), batch_size))
        self.floor.tend()

    def started(self):
        return [call.args[0].attempt_id for call in self.engine.start.call_args_list]


@pytest.fixture
def scene(monkeypatch):
    return Scene(monkeypatch)


def test_the_next_job_enters_during_the_last_decode_and_not_before(scene):
    scene.arrive("first"), scene.arrive("next"), scene.step("first")
    assert scene.started() == ["first"]
    scene.step("first", step=9)
    assert scene.started() == ["first", "next"]


def test_a_job_turned_away_at_the_door_never_reaches_the_engine(scene):
    scene.arrive("first")
    waiting = scene.arrive("cancelled")
    scene.floor.on_request(Stop("cancelled")), scene.floor.on_left("first"), scene.floor.tend()
    assert (scene.started(), waiting.deliver.call_args.args) == (["first"], (Ended("cancelled", "stopped"),))


@pytest.mark.parametrize("resumes", [True, False])
def test_a_paused_job_is_handed_back_after_a_while_if_that_loses_nothing(scene, resumes):
    paused = scene.arrive("paused", resumes=resumes)
    scene.arrive("urgent", priority=1), scene.step("urgent", after=floors.PAUSE_SECONDS - 1)
    assert (scene.started(), paused.stop.called) == (["paused", "urgent"], False)
    scene.step("urgent", after=2)
    assert (paused.stop.called, scene.floor.seats["paused"].gpu_seconds) == (resumes, 0)


def test_a_job_that_must_be_alone_leaves_before_an_urgent_one_enters(scene):
    alone = scene.arrive("alone", thrift=MemoryMode.TILED)
    scene.arrive("urgent", priority=1)
    assert (scene.started(), alone.stop.called) == (["alone"], True)
    scene.floor.on_left("alone"), scene.floor.tend()
    assert scene.started() == ["alone", "urgent"]


def test_slow_inputs_stop_a_worker_from_taking_their_own_accounts_jobs_only(scene):
    for number, account in enumerate([7] * (floors.MOST_SLOW + 1) + [8]):
        scene.floor.add(
            Mock(attempt_id=number, claim=Claim(Lease("job", 1), "demo", {}, "shape", MemoryMode.NONE, 0, account))
        )
        scene.floor.seats[number].since = -floors.FETCH_SECONDS - 1
    assert (scene.floor.work(), scene.floor.is_swamped(), scene.floor.stalled_accounts()) == (None, False, {7})


def test_stacked_jobs_share_the_time_and_a_whole_stack_may_be_publishing(scene):
    scene.arrive("0"), scene.step("0", batch_size=16)
    attempts = [scene.arrive(str(number)) for number in range(1, 16)]
    scene.step("1", batch_size=16, after=8)
    assert (scene.floor.work().room, attempts[0].deliver.call_args.args[0].metrics.gpu_seconds) == (0, 0.5)
    for attempt_id in scene.started():
        scene.floor.on_left(attempt_id)
    assert (scene.floor.work(), scene.floor.is_swamped()) == (None, False)
