"""The fixture that these tests share."""

from contextlib import closing

import pytest

from tests.support.attempts import AttemptHarness


@pytest.fixture
def harness(api_only, tmp_path):
    with closing(AttemptHarness(api_only, tmp_path)) as harness:
        yield harness
