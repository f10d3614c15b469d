"""A courier that the test itself drives."""

import pytest

from farm.server.webhooks.courier import Courier
from tests.support.fake_worker import FakeWorker
from tests.support.harness import until


class DrivenCourier:
    def __init__(self, site):
        self.dispatch = Courier(site.settings, site.db, FakeWorker(site).bucket).dispatch

    def send_until(self, condition):
        def dispatch_and_check():
            self.dispatch()
            return condition()

        return until(dispatch_and_check, 30, 0.005)


@pytest.fixture
def courier(api_only):
    return DrivenCourier(api_only)


@pytest.fixture
def fake_worker(api_only):
    return FakeWorker(api_only)
