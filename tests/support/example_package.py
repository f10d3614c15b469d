"""Installs the example runner's package with pip, into a folder of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "examples/kv-painter"


def install(folder):
    """Returns the folder to put on Python's path."""
    source = shutil.copytree(SOURCE, folder / "source")  # a build writes beside its source
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    command = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", folder / "site", source]
    subprocess.run(command, check=True)
    return folder / "site"
