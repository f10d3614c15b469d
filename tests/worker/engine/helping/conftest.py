"""Hosts of several engines, on which no helper is late because this machine is busy."""

import threading
from contextlib import ExitStack

import pytest
from diffusers.models.attention_dispatch import _AttentionBackendRegistry as Backends

from farm_worker.engine.helping import executor
from tests.support import tiny
from tests.support.host import Host


@pytest.fixture(autouse=True)
def patient_owners(monkeypatch):
    monkeypatch.setattr(executor, "LEAST_WAIT", 60)
    monkeypatch.setattr(executor, "SILENT_SECONDS", 600)


@pytest.fixture(autouse=True)
def an_attention_backend_for_each_engine(monkeypatch):
    """Diffusers has one for the process, and here each engine has only a thread."""
    usual, _ = Backends.get_active_backend()
    engine = threading.local()

    def get_active():
        name = getattr(engine, "backend", usual)
        return name, Backends._backends[name]

    monkeypatch.setattr(Backends, "get_active_backend", get_active)
    monkeypatch.setattr(Backends, "set_active_backend", lambda name: setattr(engine, "backend", name))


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
