"""Whether Triton can build on this machine. It compiles a Python extension in C before it runs any kernel."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def find_fault() -> str | None:
    """Say what is missing, and how to get it. It looks where Triton does."""
    candidates = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, candidates)):
        return "There is no C compiler. Install gcc, or correct CC."
    if not (_include_folder() / "Python.h").is_file():
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return f"There is no Python.h. Install Python's headers: python{version}-dev, or python{version}-devel."
    return None


def _include_folder() -> Path:
    scheme = sysconfig.get_default_scheme()
    if scheme == "posix_local":  # Debian's, whose folder has no headers
        scheme = "posix_prefix"
    return Path(sysconfig.get_paths(scheme=scheme)["include"])
