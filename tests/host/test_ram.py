"""RAM is what the process's control groups allow, as Docker, Kubernetes and systemd lay them out."""

from types import SimpleNamespace

import psutil
import pytest

from farm.host import ram

GIB = 2**30
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A host with 400 of 512 GiB available. It returns a function that puts this process in a control group."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=512 * GIB, available=400 * GIB))
    monkeypatch.setattr(ram, "PROC", tmp_path)

    def lay_out(membership, root, filesystem, files):
        (tmp_path / "cgroup").write_text(f"{membership}\n")
        mounts = ["22 1 8:1 / / rw - ext4 /dev/sda1 rw", f"30 22 0:26 {root} {tmp_path}/fs rw shared:4 - {filesystem}"]
        (tmp_path / "mountinfo").write_text("\n".join(mounts))
        for name, content in files.items():
            path = tmp_path / "fs" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")

    return lay_out


def gibibytes():
    return ram.total_bytes() / GIB, ram.available_bytes() / GIB


def test_a_containers_limit_counts_and_its_page_cache_is_free(machine):
    stat = f"anon {10 * GIB}\nactive_file {5 * GIB}\ninactive_file {15 * GIB}"
    files = {"memory.max": 32 * GIB, "memory.high": "max", "memory.current": 30 * GIB, "memory.stat": stat}
    machine("0::/", "/", "cgroup2 cgroup2 rw", files)
    assert gibibytes() == (32, 22)


def test_the_limit_of_a_group_further_up_counts(machine):
    pod = {"pod/memory.max": 16 * GIB, "pod/memory.current": 12 * GIB, "pod/memory.stat": "anon 0"}
    own = {"pod/own/memory.high": 8 * GIB, "pod/own/memory.current": GIB, "pod/own/memory.stat": "anon 0"}
    machine("0::/pod/own", "/", "cgroup2 cgroup2 rw", pod | own)
    assert gibibytes() == (8, 4)


def test_the_first_version_is_read_under_the_hosts_name_for_the_group(machine):
    stat = f"inactive_file 0\ntotal_inactive_file {2 * GIB}"
    files = {"memory.limit_in_bytes": 24 * GIB, "memory.usage_in_bytes": 6 * GIB, "memory.stat": stat}
    machine("5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/", "/docker/abc", "cgroup cgroup rw,memory", files)
    assert gibibytes() == (24, 20)


@pytest.mark.parametrize(
    ("membership", "filesystem", "files"),
    [
        ("0::/", "cgroup2 cgroup2 rw", {"memory.max": "max"}),
        ("4:memory:/", "cgroup cgroup rw,memory", {"memory.limit_in_bytes": V1_UNLIMITED}),
        ("0::/user.slice", "cgroup2 cgroup2 rw", {}),
    ],
)
def test_with_no_limit_it_is_the_hosts(machine, membership, filesystem, files):
    machine(membership, "/", filesystem, files)
    assert gibibytes() == (512, 400)


def test_with_no_control_groups_it_is_the_hosts(machine):
    assert gibibytes() == (512, 400)


def test_this_machines_figures_are_within_its_ram():
    assert 0 < ram.available_bytes() <= ram.total_bytes() <= psutil.virtual_memory().total
