"""Fixtures for the tests of inputs and outputs."""

import pytest

from tests.support.disks import CannotMount, small_disk


@pytest.fixture
def source(tmp_path):
    """Where a test puts a user's file."""
    return tmp_path / "input"


@pytest.fixture
def disk(tmp_path):
    """A scratch disk of 4 MiB."""
    try:
        with small_disk(tmp_path / "disk", 4 * 2**20) as mounted:
            yield mounted
    except CannotMount as error:
        pytest.skip(str(error))
