"""Debian's packages for the tests, unpacked once beside the servers, with no need of root."""

import fcntl
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from farm.cli.local.programs import default_prefix


class NotInstalled(Exception):
    pass


@contextmanager
def folder_for(name):
    """Yields where a program of the tests belongs, while no other process may install it."""
    root = default_prefix().with_name(name)
    root.parent.mkdir(parents=True, exist_ok=True)
    with root.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield root


def unpacked(name, *other_packages):
    """The folder that has a package, and those of its dependencies that the system lacks."""
    try:
        with folder_for(name) as root:
            if not root.exists():
                _unpack(root, [name, *other_packages])
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        raise NotInstalled(f"Install {name}: it isn't on PATH, and apt couldn't fetch it. {cause}") from None
    return root


def environment(root, *own_libraries):
    """The variables with which a program there finds its libraries and fonts."""
    patterns = (*own_libraries, "usr/lib/*-linux-*", "usr/lib/*-linux-*/pulseaudio", "lib/*-linux-*")
    libraries = os.pathsep.join(str(folder) for pattern in patterns for folder in root.glob(pattern))
    return os.environ | {"LD_LIBRARY_PATH": libraries, "FONTCONFIG_FILE": str(root / "fonts.conf")}


def _unpack(root, packages):
    """apt downloads them into lists and archives of its own."""
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        lists, archives, draft = (Path(scratch, name) for name in ("lists", "archives", "root"))
        for folder in (lists, archives):
            (folder / "partial").mkdir(parents=True)
        apt = ["apt-get", "-qy", f"-oDir::State::Lists={lists}", f"-oDir::Cache={scratch}", "-oDebug::NoLocking=1"]
        install = ["install", "--download-only", "--no-install-recommends", "--reinstall", *packages]
        for command in ([*apt, "update"], [*apt, *install]):
            subprocess.run(command, check=True, capture_output=True, text=True)
        for package in archives.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, draft], check=True, capture_output=True, text=True)
        fonts = f"<fontconfig><dir>{root}/usr/share/fonts</dir><cachedir>{root}/font-cache</cachedir></fontconfig>"
        (draft / "fonts.conf").write_text(fonts)
        draft.rename(root)
