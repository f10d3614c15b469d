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
from pathlib import Path

import pytest

from farm import Client
from farm.cli.local import identity, postgres, programs
from farm.cli.local.children import Program
from tests.support import clips
from tests.support.harness import Processes, until

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    prefix, project = programs.default_prefix().with_name("compose"), tmp_path_factory.mktemp("compose")
    if not (prefix / "bin/docker-compose").exists():
        asyncio.run(programs.install(["docker-compose"], prefix))
    shutil.copy(ROOT / "docker-compose.yml", project)
    command = [prefix / "bin/docker-compose", "--profile=*", "config", "--format=json"]
    return project, lambda: subprocess.run(command, cwd=project, env={"HOME": project}, capture_output=True, text=True)


def test_the_services_refuse_to_start_without_secrets_and_make_a_clip_with_them(compose, tmp_path):
    project, configure = compose
    assert (configure().returncode, "make-env" in configure().stderr) == (1, True)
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

    services, bin_folder = json.loads(localise(resolved))["services"], programs.ensure_programs(print)
    (garage_config := tmp_path / "garage.toml").write_text(localise((ROOT / "deploy/garage.toml").read_text()))
    base = {
        "PATH": f"{Path(sys.executable).parent}:{bin_folder}:{os.defpath}",
        "HOME": str(tmp_path),
        "OMP_NUM_THREADS": "1",
    }
    base |= {"GARAGE_CONFIG_FILE": str(garage_config), "PGPORT": ports["5432"], "FARM_PORT": ports["8700"]}

    def env(name):
        return base | services[name]["environment"] | {"FARM_ALIVE_FILE": str(tmp_path / f"{name}.alive")}

    def healthy(name):
        kind, *test = services[name]["healthcheck"]["test"]
        test[1:1] = ["-p", ports["6379"]] * (name == "valkey")
        return not subprocess.run(test, shell=kind == "CMD-SHELL", env=env(name), capture_output=True).returncode

    running = Processes(tmp_path)
    try:
        # What the postgres image does with its two variables: a superuser, and a database of the same name.
        local = identity.Identity(
            ports={"postgres": int(ports["5432"])}, postgres_password=secrets["POSTGRES_PASSWORD"]
        )
        database = postgres.program(bin_folder, running.folder, local)
        running.launch(
            Program(
                "postgres",
                database.command + services["postgres"]["command"][1:],
                database.stop_signal,
                database.options,
            )
        )
        until(lambda: healthy("postgres"))
        owner = env("postgres") | {"PGPASSWORD": secrets["POSTGRES_PASSWORD"]}
        subprocess.run(["createdb", "-h127.0.0.1", "-U", *[owner["POSTGRES_USER"]] * 2], env=owner, check=True)

        for name in ("valkey", "s3", "bucket", "migrate", "bucket", "migrate", "api", "keeper", "cpu-worker", "worker"):
            command = services[name]["command"] + ["--port", ports["6379"], "--bind", "127.0.0.1"] * (name == "valkey")
            assert name in ("bucket", "migrate") or not healthy(name)
            running.launch(
                Program(name, command, options={"env": env(name) | {"CUDA_VISIBLE_DEVICES": ""}, "cwd": tmp_path})
            )
            if name in ("bucket", "migrate", "worker"):
                assert running.process(name).wait(120) == (name == "worker"), running.log(name)
            else:
                until(lambda name=name: healthy(name))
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
        return until(lambda: "farm_worker" in (line := running.process(name).cmdline()) and line)[-1]

    try:
        assert [gpu_of("a"), gpu_of("b")] == ["0", "1"]
        running.kill("a")
        assert gpu_of("c") == "0"
    finally:
        for name in running.programs:
            running.kill(name)
        running.children.close()
