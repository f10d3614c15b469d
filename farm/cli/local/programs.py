"""Installs the three servers from conda-forge, once for each user."""

import asyncio
import fcntl
import os
import platform
import shutil
from collections.abc import Callable
from pathlib import Path

from farm.spec.errors import SetupError

# A data folder opens only under the major version of PostgreSQL that made it.
PACKAGES = ["postgresql 18.*", "valkey-server 9.*", "garage 2.*"]
PROGRAMS = ["postgres", "initdb", "valkey-server", "garage"]
PLATFORMS = {("Linux", "x86_64"), ("Linux", "aarch64"), ("Darwin", "arm64"), ("Darwin", "x86_64")}
ELSEWHERE = "use docker-compose.yml, or run `farm api`, `worker` and `keeper` on your own servers (docs/deployment.md)"


def default_prefix() -> Path:
    """Root's is outside its home, which the unprivileged user that runs PostgreSQL can't enter."""
    if os.geteuid() == 0:
        return Path("/opt/diffusion-farm/servers")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "diffusion-farm/servers"


def ensure_programs(say: Callable[[str], None]) -> Path:
    """The folder that holds the programs."""
    if (platform.system(), platform.machine()) not in PLATFORMS:
        raise SetupError(f"There are no server builds for {platform.system()} {platform.machine()}: {ELSEWHERE}.")
    prefix = Path(os.environ.get("FARM_SERVERS_DIR") or default_prefix()).resolve()
    unfinished = prefix / ".installing"

    def installed() -> bool:
        return not unfinished.exists() and all((prefix / "bin" / name).exists() for name in PROGRAMS)

    if installed():
        return prefix / "bin"
    umask = os.umask(0o022)
    try:
        prefix.mkdir(parents=True, exist_ok=True)
        with (prefix / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not installed():
                say(f"Installing PostgreSQL, Valkey and Garage into {prefix} (once; about 65 MB to download).")
                if unfinished.exists():
                    shutil.rmtree(prefix / "conda-meta", ignore_errors=True)  # so that every package is linked anew
                unfinished.touch()
                asyncio.run(install(PACKAGES, prefix))
                unfinished.unlink()
    except Exception as error:  # rattler's errors share no base class
        raise SetupError(
            f"Could not install the servers from conda-forge into {prefix}: {str(error).strip()}\n"
            f"Check the network and the disk, then run this again. FARM_SERVERS_DIR names another folder. "
            f"Or {ELSEWHERE}."
        ) from error
    finally:
        os.umask(umask)
    return prefix / "bin"


async def install(packages: list[str], prefix: Path) -> None:
    import rattler  # slow to import, and needed once

    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
