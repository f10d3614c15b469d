"""The `farm` command on one machine, as a user runs it."""

import json
import os
import platform
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from farm import Client
from farm.cli.local import identity, programs
from farm.cli.local.folder import Folder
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


@pytest.fixture
def up(tmp_path):
    folder, started = Folder(tmp_path / "my farm"), []

    def start(workers):
        given = os.environ | {"FARM_OUTBOUND_ALLOW": "127.0.0.1, hooks.internal"}
        arguments = ["up", "--dir", folder.path, "--port", str(identity.free_port()), "--workers", str(workers)]
        started.append(process := psutil.Popen([*FARM, *arguments], stdout=subprocess.PIPE, text=True, env=given))
        assert "The farm is up" in process.stdout.readline()
        env = folder.read_env()
        return process, Client(env["FARM_URL"], env["FARM_API_KEY"])

    yield folder, start
    for process in started:
        if process.poll() is None:
            process.terminate()
            process.wait(60)


def test_render_starts_a_farm_for_the_duration_and_says_what_the_model_is(tmp_path):
    env = {"FARM_DIR": str(tmp_path / "farm"), "http_proxy": f"http://127.0.0.1:{identity.free_port()}"}
    done = run("render", "a red circle moving left", "-o", tmp_path / "out.mp4", env=env)
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'out.mp4'}\n"), done.stderr
    assert all(word in done.stderr for word in ("toy", "triangle", "wan2.2-5b"))
    assert clips.meaning(clips.decode((tmp_path / "out.mp4").read_bytes())) == ("red", "left")
    pids = json.loads((tmp_path / "farm/pids.json").read_text())
    assert (len(pids), [pid for pid, _, _ in pids if psutil.pid_exists(pid)]) == (6, [])


def test_data_survives_kill_9_and_ctrl_c_leaves_no_process(up):
    folder, start = up
    process, client = start(workers=0)
    job, family = client.submit("a blue circle moving down"), process.children(recursive=True)
    assert (folder.env_file.stat().st_mode & 0o077, client.request("GET", "/v1/workers")["data"]) == (0, [])
    listening = [c.laddr.ip for child in family for c in child.net_connections() if c.status == psutil.CONN_LISTEN]
    assert set(listening) == {"127.0.0.1"}
    assert "already running" in run("up", "--dir", folder.path, env={}).stderr
    process.kill()
    until(lambda: all(map(ended, family)))

    process, client = start(workers=0)
    here = {"FARM_DIR": str(folder.path)}
    worker = psutil.Popen([*FARM, "worker"], env=os.environ | here)
    try:
        assert client.wait(job, 120).status == "succeeded"
        assert worker.environ()["FARM_OUTBOUND_ALLOW"] == "127.0.0.1, hooks.internal"
    finally:
        worker.kill()
    assert run("workers", "list", env=here | {"FARM_API_KEY": client.create_key("ada").key}).returncode == 5
    for victim in [process, *process.children(recursive=True)]:
        victim.kill()

    process, client = start(workers=0)
    assert clips.meaning(clips.frames_of(client.get(job))) == ("blue", "down")
    listed = run("jobs", "list", "--json", env=here)
    assert [entry["id"] for entry in json.loads(listed.stdout)] == [job.id]
    next(child for child in process.children() if "keeper" in child.cmdline()).kill()
    until(lambda: any(not ended(child) and "keeper" in child.cmdline() for child in process.children()))
    family = process.children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert (process.wait(60), all(map(ended, family)), folder.env_file.exists()) == (0, True, False)


def test_a_busy_port_names_the_remedy(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("up", "--dir", tmp_path, "--port", taken.getsockname()[1], env={})
    assert (done.returncode, "farm up --port" in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_a_farm_does_not_move_in_on_other_files_of_its_names(tmp_path):
    (tmp_path / "env").write_text("mine")
    done = run("up", "--dir", tmp_path, "--port", identity.free_port(), env={})
    assert ("would overwrite" in done.stderr, [path.read_text() for path in tmp_path.iterdir()]) == (True, ["mine"])


def test_a_failed_install_or_an_unknown_platform_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_SERVERS_DIR", str(tmp_path))
    monkeypatch.setattr(programs, "PACKAGES", ["valkey-server 0.0.*"])
    with pytest.raises(SetupError, match="Check the network"):
        programs.ensure_programs(print)
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(SetupError, match=r"riscv64: use docker-compose\.yml"):
        programs.ensure_programs(print)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["render", "red", "--width", 64], "only 128x128"),
        (["render", "red", "-o", "out.gif"], "End the name"),
        (["render", "red", "-o", "/no/such/out.mp4"], "not a folder"),
        (["render", "red", "--image", "missing.png"], "no file"),
        (["render", "red", "-m", "wan2.2-5b", "--seconds", 9999], "downloads about 34 GB"),
        (["models", "add", "m", "owner/name", "--set", "widht=8"], "Did you mean 'width'?"),
        (["models", "add", "m", "./nowhere"], "model_index.json"),
        (["jobs", "get", "job_0"], "no such job"),
    ],
)
def test_a_mistake_gets_a_message_and_makes_no_job(api_only, arguments, words):
    done = run(*arguments, env=api_only.environment())
    assert (done.returncode > 0, words in done.stderr, "Traceback" in done.stderr) == (True, True, False), done.stderr
    assert api_only.sql("SELECT id FROM jobs") == []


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


def test_a_prompt_stays_text_in_a_table(api_only):
    api_only.client.submit("[bold]red[/] \x1b[2J")
    assert "[bold]red[/]  [2J" in run("jobs", "list", env=api_only.environment(COLUMNS=200)).stdout
