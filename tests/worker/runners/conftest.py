"""A mock Hub, and a small model to fetch."""

import shutil

import pytest

from farm.models.presets import DEMO_FOLDER
from tests.support.hub import hub_in_use


@pytest.fixture
def hub(tmp_path):
    with hub_in_use(tmp_path / "huggingface") as mock:
        yield mock


@pytest.fixture
def folder(tmp_path):
    """A copy of the demo model."""
    return shutil.copytree(DEMO_FOLDER, tmp_path / "model")
