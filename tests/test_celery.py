"""`celery -A farm.celery` refuses what can't work. tests/server/bus has what it shows."""

import pytest

from tests.support.celery_node import celery

pytestmark = pytest.mark.slow


def test_it_starts_no_worker_that_would_have_no_engine(site):
    done = celery(site, "worker")
    assert done.returncode == 1
    assert "farm worker" in done.stderr


def test_without_the_farms_redis_it_names_the_setting(site):
    del site.env["FARM_REDIS_URL"]
    done = celery(site, "status")
    assert done.returncode == 1
    assert "FARM_REDIS_URL" in done.stderr
