"""The RAM that this process may use. In a container that is its control group's limit, which psutil doesn't see."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

PROC = Path("/proc/self")


@dataclass(frozen=True)
class _Names:
    """What one version of Linux's control groups calls its figures."""

    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]


V1 = _Names(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
V2 = _Names(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


@dataclass(frozen=True)
class _Group:
    folder: Path
    names: _Names

    def limit(self) -> int | None:
        limits = []
        for name in self.names.limits:
            with suppress(OSError, ValueError):  # with no limit, the file is absent or says "max"
                limits.append(int((self.folder / name).read_text()))
        return min(limits, default=None)

    def used(self) -> int:
        """Bytes in use, less the page cache, which the kernel gives up before it kills anything."""
        try:
            usage = int((self.folder / self.names.usage).read_text())
            lines = (self.folder / "memory.stat").read_text().splitlines()
        except OSError:  # some sandboxes show only the limit
            return int(psutil.Process().memory_info().rss)
        figures = dict(line.split() for line in lines)
        return max(0, usage - sum(int(figures.get(name, 0)) for name in self.names.page_cache))


def total_bytes() -> int:
    """The machine's RAM, or the least limit of this process's control groups."""
    limits = [group.limit() for group in _groups(PROC)]
    return min(size for size in [psutil.virtual_memory().total, *limits] if size is not None)


def available_bytes() -> int:
    """What this process could still allocate without swapping or being killed."""
    memory = psutil.virtual_memory()
    available = int(memory.available)
    for group in _groups(PROC):
        limit = group.limit()
        if limit is not None and limit < memory.total:
            available = min(available, max(0, limit - group.used()))
    return available


@cache
def _groups(proc: Path) -> list[_Group]:
    """The process's memory group and those above it, whose limits hold for it too."""
    try:
        memberships = (proc / "cgroup").read_text().splitlines()
        mounts = (proc / "mountinfo").read_text().splitlines()
    except OSError:  # not Linux
        return []
    paths = {}
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            paths[V2] = Path(path)
        elif "memory" in controllers.split(","):
            paths[V1] = Path(path)
    groups = []
    for names, root, mount_point in _memory_mounts(mounts):
        # A container often has its own group mounted as the top, under the name that the host gives it.
        own = paths.get(names, root)
        inside = own.relative_to(root) if own.is_relative_to(root) else Path()
        groups += [_Group(mount_point / level, names) for level in (inside, *inside.parents)]
    return groups


def _memory_mounts(mounts: list[str]) -> Iterator[tuple[_Names, Path, Path]]:
    """Each mounted hierarchy that may limit memory, with the group at its top and where it is mounted."""
    for mount in mounts:
        place, _, filesystem = mount.partition(" - ")
        root, mount_point = place.split()[3:5]
        kind, *_, options = filesystem.split()
        if kind == "cgroup2":
            yield V2, Path(root), Path(mount_point)
        elif kind == "cgroup" and "memory" in options.split(","):
            yield V1, Path(root), Path(mount_point)
