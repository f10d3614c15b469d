"""Installs the three servers from conda-forge, once for each user."""

import asyncio
import fcntl
import os
import platform
import shutil
from collections.abc import Callable
from pathlib import Path

from farm.spec.errors import SetupError

Say = Callable[[str], None]
"""Shows the user a remark."""

# A data folder opens only under the major version of PostgreSQL that made it.
PACKAGES = ["postgresql 18.*", "valkey-server 9.*", "garage 2.*"]
PROGRAMS = ["postgres", "initdb", "pg_dump", "pg_restore", "valkey-server", "garage"]
PLATFORMS = {("Linux", "x86_64"), ("Linux", "aarch64"), ("Darwin", "arm64"), ("Darwin", "x86_64")}
UNFINISHED = ".installing"
"""A file that marks an installation which has begun and not ended."""
ELSEWHERE = "use docker-compose.yml, or run `farm api`, `worker` and `keeper` on your own servers (docs/deployment.md)"


def default_prefix() -> Path:
    """Where the servers are installed. Root's is outside its home, which PostgreSQL's user can't enter."""
    if os.geteuid() == 0:
        return Path("/opt/diffusion-farm/servers")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "diffusion-farm/servers"


def ensure_programs(say: Say) -> Path:
    """Install the servers if need be, and return the folder that holds their programs."""
    if (platform.system(), platform.machine()) not in PLATFORMS:
        raise SetupError(f"There are no server builds for {platform.system()} {platform.machine()}: {ELSEWHERE}.")
    prefix = Path(os.environ.get("FARM_SERVERS_DIR") or default_prefix()).resolve()
    if _is_installed(prefix):
        return prefix / "bin"
    umask = os.umask(0o022)  # PostgreSQL may run as another user.
    try:
        _install_servers(prefix, say)
    except Exception as error:  # rattler's errors share no base class
        raise SetupError(
            f"Could not install the servers from conda-forge into {prefix}: {str(error).strip()}\n"
            f"Check the network and the disk, then run this again. FARM_SERVERS_DIR names another folder. "
            f"Or {ELSEWHERE}."
        ) from error
    finally:
        os.umask(umask)
    return prefix / "bin"


def _is_installed(prefix: Path) -> bool:
    if (prefix / UNFINISHED).exists():
        return False
    return all((prefix / "bin" / name).exists() for name in PROGRAMS)


def _install_servers(prefix: Path, say: Say) -> None:
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if _is_installed(prefix):  # By the process that held the lock.
            return
        say(f"Installing PostgreSQL, Valkey and Garage into {prefix} (once; about 65 MB to download).")
        unfinished = prefix / UNFINISHED
        if unfinished.exists():
            # Without its records, rattler links every package anew.
            shutil.rmtree(prefix / "conda-meta", ignore_errors=True)
        unfinished.touch()
        asyncio.run(install(PACKAGES, prefix))
        unfinished.unlink()


async def install(packages: list[str], prefix: Path) -> None:
    import rattler  # slow to import, and needed once

    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
