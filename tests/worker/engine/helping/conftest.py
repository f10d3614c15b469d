"""Hosts of several engines, on which no helper is late because this machine is busy."""

from contextlib import ExitStack

import pytest

from farm_worker.engine.helping import executor
from tests.support import tiny
from tests.support.host import Host


@pytest.fixture(autouse=True)
def patient_owners(monkeypatch):
    monkeypatch.setattr(executor, "LEAST_WAIT", 60)
    monkeypatch.setattr(executor, "SILENT_SECONDS", 600)


@pytest.fixture(scope="session")
def wan_folder(tmp_path_factory):
    return tiny.saved(tiny.wan, tmp_path_factory.mktemp("wan"))


@pytest.fixture
def host_of(tmp_path):
    with ExitStack() as hosts:
        yield lambda source, **settings: hosts.enter_context(Host(source, tmp_path, **settings))


@pytest.fixture(scope="module")
def wan_host(wan_folder, tmp_path_factory):
    """Tests share it, and leave it idle."""
    with Host(wan_folder, tmp_path_factory.mktemp("host")) as host:
        yield host


@pytest.fixture(scope="module")
def helper(wan_host):
    return wan_host.add_helper()
