"""A Chromium for the tests: the one on PATH, or else Debian's, unpacked once into a cache with no need of root."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

from farm.cli.local.programs import default_prefix

NAMES = ["chromium", "chromium-browser", "google-chrome", "google-chrome-stable"]
# It looks up no name, and so reaches nothing but the farm under test.
FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]


class NoChromium(Exception):
    pass


def _unpack(root):
    """apt downloads what the system lacks, into lists and archives of its own."""
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        lists, archives, draft = (Path(scratch, name) for name in ("lists", "archives", "root"))
        for folder in (lists, archives):
            (folder / "partial").mkdir(parents=True)
        apt = ["apt-get", "-qy", f"-oDir::State::Lists={lists}", f"-oDir::Cache={scratch}", "-oDebug::NoLocking=1"]
        wanted = ["--download-only", "--no-install-recommends", "--reinstall", "chromium", "chromium-common"]
        for command in ([*apt, "update"], [*apt, "install", *wanted, "fonts-liberation"]):
            subprocess.run(command, check=True, capture_output=True, text=True)
        for package in archives.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, draft], check=True, capture_output=True, text=True)
        fonts = f"<fontconfig><dir>{root}/usr/share/fonts</dir><cachedir>{root}/font-cache</cachedir></fontconfig>"
        (draft / "fonts.conf").write_text(fonts)
        draft.rename(root)


def find():
    """The program, and the environment to run it in."""
    if found := next(filter(None, map(shutil.which, NAMES)), None):
        return found, dict(os.environ)
    root = default_prefix().with_name("chromium")
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        with root.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not root.exists():
                _unpack(root)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        raise NoChromium(f"Install Chromium or Chrome: none is on PATH, and apt couldn't fetch one. {cause}") from None
    patterns = ("usr/lib/chromium", "usr/lib/*-linux-*", "usr/lib/*-linux-*/pulseaudio", "lib/*-linux-*")
    libraries = os.pathsep.join(str(folder) for pattern in patterns for folder in root.glob(pattern))
    own = {"LD_LIBRARY_PATH": libraries, "FONTCONFIG_FILE": str(root / "fonts.conf")}
    return str(root / "usr/lib/chromium/chromium"), os.environ | own


@contextmanager
def running():
    program, env = find()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, env=env, args=FLAGS)
