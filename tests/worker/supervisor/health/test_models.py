"""When a worker tries a model again, gives up on it, or tests itself."""

from types import SimpleNamespace

import pytest

from farm.models import presets
from farm.spec.card import Options
from farm.spec.job import Failure
from farm.spec.model_config import ModelConfig
from farm_worker.protocol import Ended
from farm_worker.supervisor.health import models, self_test

NEW = ModelConfig(name="new", version=1, source="/models/new", options=Options(), card=None)
LOADED_BEFORE = NEW.model_copy(update={"card": presets.demo_card()})
NAN = Ended("attempt", "failed", Failure(code="non_finite_output", message="NaN"))
WAIT_SECONDS = 3600


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    for module in (models, self_test):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def health(clock):
    return models.ModelHealth(WAIT_SECONDS)


def test_a_passing_failure_is_retried_with_backoff_and_is_hopeless_only_after_the_stated_time(clock, health):
    tries = []
    while not health.hopeless_versions():
        if health.may_try(NEW):
            tries.append(clock.now)
            health.load_failed(NEW, "The Hub is away.", lasting=False)
        clock.now += 1
    assert tries[:7] == [0, 1, 3, 7, 15, 31, 61]
    assert WAIT_SECONDS <= tries[-1] < WAIT_SECONDS + models.LONGEST_WAIT


def test_a_lasting_failure_is_hopeless_at_once_unless_the_model_has_loaded_before(health):
    health.load_failed(LOADED_BEFORE, "It is wrong.", lasting=True)
    assert health.hopeless_versions() == {}
    health.load_failed(NEW, "It is wrong.", lasting=True)
    assert health.hopeless_versions() == {"new": 1}
    assert health.may_try(NEW.model_copy(update={"version": 2}))


def test_a_load_that_keeps_failing_takes_a_tenth_of_the_engines_time_at_most(clock, health):
    for _ in range(2):
        health.load_failed(NEW, "The engine crashed.", lasting=False, engine_seconds=20)
    clock.now = 199
    assert not health.may_try(NEW)


def test_bad_jobs_alone_never_rest_a_worker_nor_fill_it_with_tests(clock, health):
    tests = self_test.SelfTests(health)
    test_seconds = 0
    while clock.now < 1000:
        tests.observe(NEW, NAN)
        if tests.begin_next(on_device=["new"]):
            test_seconds += 1
            clock.now += 1
            tests.finish(fault=None)
        clock.now += 1
        assert health.may_try(NEW)
        assert health.resting() is None
    assert 0 < test_seconds <= 50


def test_a_failed_render_of_its_own_rests_a_worker_until_a_job_succeeds(health):
    tests = self_test.SelfTests(health)
    tests.observe(NEW, NAN)
    assert tests.begin_next(on_device=["new"]) == "new"
    tests.finish(fault="It came out as NaN.")
    assert "It came out as NaN." in health.resting()
    health.rendered("another")
    assert health.resting() is None
    assert not health.may_try(NEW)
