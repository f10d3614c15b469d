"""A short chaos run. bench/chaos has the long one, which also compares waits."""

import pytest

from bench.chaos.faults import FAULTS
from bench.chaos.run import run
from bench.chaos.schedule import make_schedule


def test_a_seed_decides_every_arrival_and_fault():
    schedule = make_schedule(1, jobs=1000, seconds=500, rounds=2)
    assert schedule == make_schedule(1, jobs=1000, seconds=500, rounds=2)
    assert schedule != make_schedule(2, jobs=1000, seconds=500, rounds=2)
    assert len(schedule.arrivals) == 1000
    assert sorted(strike.fault for _, strike in schedule.strikes) == sorted(FAULTS * 2)


@pytest.mark.slow
def test_every_kind_of_fault_and_a_bad_account_do_good_jobs_no_harm(tmp_path):
    schedule = make_schedule(7, jobs=16, seconds=20, rounds=1)
    report = run(tmp_path, schedule, with_bad_account=True, long_videos=False)
    assert not any(report.damage.values()), report.describe()
    assert report.jobs == report.attempts["succeeded"] == 16
    assert report.faults.keys() & {"damage_window", "damage_carry", "damage_journal"}, report.faults
    assert report.bad_jobs["NaN latents"]
