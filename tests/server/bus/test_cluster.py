"""A Redis in cluster mode, which Celery can't use."""

import pytest
import redis

from farm.cli.local.children import Program
from farm.cli.local.identity import free_port, is_free
from farm.cli.local.programs import ensure_programs
from farm.server.bus import Bus, Consumer, cluster
from tests.support.command import said
from tests.support.harness import Processes, until


@pytest.fixture(scope="module")
def cluster_url(tmp_path_factory):
    """One node that has every slot, as a managed service's smallest cluster does."""
    running = Processes(tmp_path_factory.mktemp("cluster"))
    port = free_port()
    command = [str(ensure_programs(print) / "valkey-server"), "--bind", "127.0.0.1", "--port", str(port)]
    command += ["--cluster-enabled", "yes", "--cluster-port", str(free_port()), "--save", ""]
    running.launch(Program("valkey", command, options={"cwd": running.folder.path}))
    until(lambda: not is_free(port))
    with redis.Redis("127.0.0.1", port) as server:
        server.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
    yield f"redis://127.0.0.1:{port}"
    running.children.close()


@pytest.mark.parametrize("database", [0, 3])
def test_a_process_polls_rather_than_reconnect_for_ever(api_only, cluster_url, database):
    bus = Bus(api_only.settings_with(redis_url=f"{cluster_url}/{database}"))
    Consumer(bus, "node", on_wake=print, on_recheck=print)
    assert bus.off


def test_the_doctor_names_it(api_only, cluster_url):
    findings = said(api_only, "doctor", "--no-gpu", code=1, FARM_REDIS_URL=f"{cluster_url}/0")
    [finding] = [each for each in findings if each["check"] == "Redis"]
    assert "cluster mode disabled" in finding["remedy"]


def test_an_ordinary_or_absent_redis_is_none(api_only):
    assert not cluster.is_cluster(api_only.env["FARM_REDIS_URL"])
    assert not cluster.is_cluster(f"redis://127.0.0.1:{free_port()}/0")
