"""Starts `farm up` as a user does, and stops it after the test."""

import os
import subprocess
import sys
from dataclasses import dataclass

import psutil
import pytest

from farm import Client
from farm.cli.local.folder import Folder
from farm.cli.local.identity import free_port


@dataclass(frozen=True)
class RunningFarm:
    folder: Folder
    process: psutil.Popen
    client: Client

    def stop(self):
        if self.process.poll() is None:
            self.process.terminate()
            self.process.wait(60)


@pytest.fixture
def farm_up():
    """Starts a farm with no worker in a folder. Keywords are environment variables."""
    started = []

    def start(path, **env):
        command = [sys.executable, "-m", "farm", "up", "--dir", path, "--port", str(free_port()), "--workers", "0"]
        process = psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | env)
        assert "The farm is up" in process.stdout.readline()
        folder = Folder(path)
        settings = folder.read_env()
        started.append(RunningFarm(folder, process, Client(settings["FARM_URL"], settings["FARM_API_KEY"])))
        return started[-1]

    yield start
    for farm in started:
        farm.stop()
