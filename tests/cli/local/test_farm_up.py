"""The `farm` command on one machine, as a user runs it."""

import json
import os
import platform
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from farm.cli.local import identity, programs
from farm.spec.errors import SetupError
from tests.support import clips
from tests.support.harness import until

FARM = [sys.executable, "-m", "farm"]


def run(*arguments, env):
    return subprocess.run(
        [*FARM, *map(str, arguments)], env=os.environ | env, capture_output=True, text=True, timeout=200
    )


def ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_render_starts_a_farm_for_the_duration_and_says_what_the_model_is(tmp_path):
    env = {"FARM_DIR": str(tmp_path / "farm"), "http_proxy": f"http://127.0.0.1:{identity.free_port()}"}
    done = run("render", "a red circle moving left", "-o", tmp_path / "out.mp4", env=env)
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"{tmp_path / 'out.mp4'}\n", done.stderr
    assert all(word in done.stderr for word in ("toy", "triangle", "wan2.2-5b"))
    assert clips.meaning(clips.decode((tmp_path / "out.mp4").read_bytes())) == ("red", "left")
    pids = json.loads((tmp_path / "farm/pids.json").read_text())
    assert len(pids) == 6
    assert [pid for pid, _, _ in pids if psutil.pid_exists(pid)] == []


@pytest.mark.slow
def test_data_survives_kill_9_and_ctrl_c_leaves_no_process(farm_up, tmp_path):
    path = tmp_path / "my farm"
    here = {"FARM_DIR": str(path)}
    allowed = "127.0.0.1, hooks.internal"

    farm = farm_up(path)
    job = farm.client.submit("a blue circle moving down")
    descendants = farm.process.children(recursive=True)
    assert farm.folder.env_file.stat().st_mode & 0o077 == 0
    assert farm.client.workers() == []
    sockets = [each for child in descendants for each in child.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert "already running" in run("up", "--dir", path, env={}).stderr
    farm.process.kill()
    until(lambda: all(map(ended, descendants)))

    # A worker joins by itself. Then every process is killed, the guardian too.
    farm = farm_up(path, FARM_OUTBOUND_ALLOW=allowed)
    worker = psutil.Popen([*FARM, "worker"], env=os.environ | here)
    try:
        assert farm.client.wait(job, 120).status == "succeeded"
        assert worker.environ()["FARM_OUTBOUND_ALLOW"] == allowed
    finally:
        worker.kill()
    users_key = farm.client.create_key("ada").key
    assert run("workers", "list", env=here | {"FARM_API_KEY": users_key}).returncode == 5
    for victim in [farm.process, *farm.process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            victim.kill()

    farm = farm_up(path)
    assert clips.meaning(clips.frames_of(farm.client.get(job))) == ("blue", "down")
    listed = run("jobs", "list", "--json", env=here)
    assert [entry["id"] for entry in json.loads(listed.stdout)] == [job.id]

    def keepers():
        return [child for child in farm.process.children() if not ended(child) and "keeper" in child.cmdline()]

    [keeper] = keepers()
    keeper.kill()
    until(lambda: keepers() not in ([], [keeper]))

    descendants = farm.process.children(recursive=True)
    farm.process.send_signal(signal.SIGINT)
    assert farm.process.wait(60) == 0
    assert all(map(ended, descendants))
    assert not farm.folder.env_file.exists()


@pytest.mark.slow
def test_a_busy_port_names_the_remedy(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("up", "--dir", tmp_path, "--port", taken.getsockname()[1], env={})
    assert done.returncode == 1
    assert "farm up --port" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_farm_does_not_move_in_on_other_files_of_its_names(tmp_path):
    (tmp_path / "env").write_text("mine")
    done = run("up", "--dir", tmp_path, "--port", identity.free_port(), env={})
    assert "would overwrite" in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_a_failed_install_or_an_unknown_platform_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_SERVERS_DIR", str(tmp_path))
    monkeypatch.setattr(programs, "PACKAGES", ["valkey-server 0.0.*"])
    with pytest.raises(SetupError, match="Check the network"):
        programs.ensure_programs(print)
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(SetupError, match=r"riscv64: use docker-compose\.yml"):
        programs.ensure_programs(print)


@pytest.mark.slow
def test_on_windows_the_client_works_and_farm_up_names_the_remedy(api_only):
    script = """import sys, click, httpx2, rich.console
sys.modules.update(fcntl=None, resource=None, pwd=None, celery=None, psycopg=None, torch=None)
import farm.cli.connect, types
farm.cli.connect.sys = types.SimpleNamespace(platform="win32")
farm.cli.main()"""
    for command, words in [(["models", "list"], "demo (default)"), (["up"], "Use WSL 2")]:
        done = subprocess.run(
            [sys.executable, "-c", script, *command], env=api_only.environment(), capture_output=True, text=True
        )
        assert words in done.stdout + done.stderr
