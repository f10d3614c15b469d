"""Real servers for every test: one PostgreSQL, Valkey and Garage, with a site of its own for each farm."""

import gc
import os

# One thread in every process, so that workers and the reference renders here round alike and share two cores.
os.environ["OMP_NUM_THREADS"] = "1"
# Tests start hundreds of processes, and each would compile the farm's modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
for name in [name for name in os.environ if name.startswith("FARM_") and name != "FARM_SERVERS_DIR"]:
    del os.environ[name]

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from farm.server.startup import importing  # noqa: E402
from tests.support import schedule  # noqa: E402
from tests.support.harness import Receiver, Servers, Site  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

RUNNING_FARM = pytest.StashKey[Site]()
KEEP_FREED_MEMORY = f"glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**32}"
"""Otherwise every large tensor gets new pages from the kernel, which is half the cost of a video at a real size."""


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would put files of few tests last, and those are the long ones
    config.addinivalue_line("markers", "quick: uses the `site` fixture, but starts no process on it")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.set_threshold(50_000)  # the usual 700 costs Hypothesis and torch.compile a twentieth of their time
    with importing():
        return (yield)


def pytest_xdist_make_scheduler(config, log):
    return schedule.Scheduling(config, log) if config.getoption("dist") == "loadfile" else None


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Mark as slow the tests that use a whole farm, or a site to start processes on."""
    schedule.put_in_order(items)
    for item in items:
        starts_processes = "site" in item.fixturenames and not item.get_closest_marker("quick")
        if starts_processes or schedule.uses_farm(item):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    """Stop the shared farm after its last test. Even when idle it takes a twentieth of a core."""
    stash = item.config.stash
    if RUNNING_FARM in stash and not schedule.is_farm_still_needed(item):
        stash[RUNNING_FARM].kill_all()
        del stash[RUNNING_FARM]


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("servers")) as running:
        # Tests kill processes, never the machine, so nothing needs to reach the disk.
        running.administer("ALTER SYSTEM SET fsync = off")
        running.administer("SELECT pg_reload_conf()")
        yield running


@pytest.fixture(scope="session")
def farm(servers, pytestconfig):
    """A whole farm that tests share, and so leave running and with an empty queue."""
    with Site(servers, journal_seconds=0.5) as site:
        site.start("worker", wait=False, GLIBC_TUNABLES=KEEP_FREED_MEMORY)
        site.start("api", "keeper")
        site.wait_for("worker")
        pytestconfig.stash[RUNNING_FARM] = site
        yield site


@pytest.fixture
def site(servers):
    """A migrated database with nothing running on it, and short periods."""
    with Site(servers, lease_seconds=3, journal_seconds=0.5) as fresh:
        yield fresh


@pytest.fixture
def receiver():
    with Receiver() as listening:
        yield listening


@pytest.fixture(scope="session")
def faulty_model(tmp_path_factory):
    from tests.support import faulty

    return faulty.saved(tmp_path_factory.mktemp("models") / "faulty")


@pytest.fixture(scope="session")
def _api_only(servers):
    with Site(servers, outbound_allow="127.0.0.1") as site:
        site.start("api")
        yield site


@pytest.fixture
def api_only(_api_only):
    """An API with no worker or keeper behind it, and no jobs. A test plays those parts itself."""
    yield _api_only
    with _api_only.db.begin() as tx:
        tx.run("DELETE FROM deliveries; DELETE FROM batch_webhooks; DELETE FROM jobs; DELETE FROM workers")
