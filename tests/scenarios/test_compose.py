"""docker-compose.yml without a Docker engine: Compose resolves it, and its services run here as plain processes.

Only host names, ports and paths are rewritten, to loopback and a scratch folder.
"""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from farm import Client
from farm.cli.local import identity, postgres, programs
from farm.cli.local.children import Program
from tests.support import clips
from tests.support.harness import Processes, until

ROOT = Path(__file__).parents[2]
ONE_OFF = ("bucket", "migrate")
"""The services that do their work and exit."""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    prefix = programs.default_prefix().with_name("compose")
    project = tmp_path_factory.mktemp("compose")
    if not (prefix / "bin/docker-compose").exists():
        asyncio.run(programs.install(["docker-compose"], prefix))
    shutil.copy(ROOT / "docker-compose.yml", project)
    command = [prefix / "bin/docker-compose", "--profile=*", "config", "--format=json"]
    return project, lambda: subprocess.run(command, cwd=project, env={"HOME": project}, capture_output=True, text=True)


def test_the_services_refuse_to_start_without_secrets_and_make_a_clip_with_them(compose, tmp_path):
    project, configure = compose
    assert configure().returncode == 1
    assert "make-env" in configure().stderr
    subprocess.run([ROOT / "deploy/make-env"], cwd=project, check=True)
    secrets = dict(line.split("=") for line in (project / ".env").read_text().splitlines())
    resolved = configure().stdout
    published = [port for service in json.loads(resolved)["services"].values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in published} == {"127.0.0.1"}

    ports = {}
    for port in ("5432", "6379", "3900", "3901", "3903", "8700"):
        ports[port] = str(identity.free_port(list(map(int, ports.values()))))

    def localise(text):
        text = re.sub(
            r"\b(postgres|valkey|s3|0\.0\.0\.0|127\.0\.0\.1):(\d{4})\b", lambda m: f"127.0.0.1:{ports[m[2]]}", text
        )
        text = re.sub(r"/var/lib/garage|/home/farm/.cache", str(tmp_path), text)
        return text.replace("0.0.0.0", "127.0.0.1").replace("$$", "$").replace("/garage", "garage")

    services = json.loads(localise(resolved))["services"]
    bin_folder = programs.ensure_programs(print)
    garage_config = tmp_path / "garage.toml"
    garage_config.write_text(localise((ROOT / "deploy/garage.toml").read_text()))
    base = {
        "PATH": f"{Path(sys.executable).parent}:{bin_folder}:{os.defpath}",
        "HOME": str(tmp_path),
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(str(ROOT / folder) for folder in (".", "api", "worker")),
    }
    base |= {"GARAGE_CONFIG_FILE": str(garage_config), "PGPORT": ports["5432"], "FARM_PORT": ports["8700"]}

    def env(name):
        return base | services[name]["environment"] | {"FARM_ALIVE_FILE": str(tmp_path / f"{name}.alive")}

    def healthy(name):
        kind, *test = services[name]["healthcheck"]["test"]
        if name == "valkey":
            test = [test[0], "-p", ports["6379"], *test[1:]]
        return not subprocess.run(test, shell=kind == "CMD-SHELL", env=env(name), capture_output=True).returncode

    def launch(name):
        command = services[name]["command"]
        if name == "valkey":
            command = [*command, "--port", ports["6379"], "--bind", "127.0.0.1"]
        options = {"env": env(name) | {"CUDA_VISIBLE_DEVICES": ""}, "cwd": tmp_path}
        running.launch(Program(name, command, options=options))
        return running.process(name)

    def start_and_check(name):
        assert not healthy(name)
        launch(name)
        until(lambda: healthy(name))

    running = Processes(tmp_path)
    try:
        # What the postgres image does with its two variables: a superuser, and a database of the same name.
        local = identity.Identity(
            ports={"postgres": int(ports["5432"])}, postgres_password=secrets["POSTGRES_PASSWORD"]
        )
        database = postgres.program(bin_folder, running.folder, local)
        flags = services["postgres"]["command"][1:]
        running.launch(replace(database, command=database.command + flags))
        until(lambda: healthy("postgres"))
        owner = env("postgres") | {"PGPASSWORD": secrets["POSTGRES_PASSWORD"]}
        user = owner["POSTGRES_USER"]
        subprocess.run(["createdb", "--host=127.0.0.1", f"--username={user}", user], env=owner, check=True)

        for name in ("valkey", "s3"):
            start_and_check(name)
        for name in (*ONE_OFF, *ONE_OFF):  # Compose runs them again at each `up`.
            assert launch(name).wait(120) == 0, running.log(name)
        for name in ("api", "keeper", "cpu-worker"):
            start_and_check(name)
        assert not healthy("worker")
        assert launch("worker").wait(120) == 1
        assert "torch sees no GPU" in running.log("worker"), "a GPU worker must not fall back to the CPU unnoticed"
        with Client(localise(secrets["FARM_URL"]), secrets["FARM_API_KEY"]) as client:
            assert clips.meaning(clips.frames_of(client.generate("a white square moving up"))) == ("white", "up")
    finally:
        running.children.stop(["api", "keeper", "cpu-worker"])
        running.children.close()


def test_replicas_that_share_a_lock_folder_take_one_gpu_each(api_only, tmp_path):
    command = [sys.executable, "-m", "farm", "worker", "--gpu-locks", str(tmp_path / "locks")]
    running = Processes(tmp_path)

    def gpu_of(name):
        running.launch(Program(name, command, options={"env": api_only.environment()}))
        until(lambda: "farm_worker" in running.process(name).cmdline())
        return running.process(name).cmdline()[-1]

    try:
        assert [gpu_of("a"), gpu_of("b")] == ["0", "1"]
        running.kill("a")
        assert gpu_of("c") == "0"
    finally:
        for name in running.programs:
            running.kill(name)
        running.children.close()
