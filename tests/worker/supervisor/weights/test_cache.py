"""The disk cache of weights. Locks belong to an open file, so threads here meet them as workers do."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from farm.spec.errors import SetupError, Unavailable
from farm_worker.supervisor.weights.cache import Download, WeightsCache


def borrow(cache, name, size=100, pinned=(), fill=None):
    def write(folder):
        (folder / "part/weights").write_bytes(name.encode() * size)

    return cache.borrow(name, lambda: Download({"part/weights": size}, fill or write, pinned))


def use(cache, names, **options):
    """Borrow a bundle for each letter. Returns the letters of those that the cache then holds."""
    for name in names:
        with borrow(cache, name, **options) as folder:
            assert set((folder / "part/weights").read_text()) == {name}
    return "".join(sorted(path.name for path in cache.path.iterdir() if path.is_dir()))


def test_the_least_recently_used_goes_unless_it_is_pinned_or_in_use(tmp_path):
    cache = WeightsCache(tmp_path, 300)
    assert use(cache, "abcad") == "acd"
    assert use(cache, "e", pinned={"c"}) == "cde"
    with borrow(cache, "c"), borrow(cache, "d"), borrow(cache, "e"):
        assert use(cache, "fg") == "cdeg"
    assert use(cache, "h") == "egh"


def test_weights_too_large_for_the_disk_are_refused_before_anything_is_lost(tmp_path):
    cache = WeightsCache(tmp_path, 300)
    use(cache, "a")
    with pytest.raises(SetupError, match="FARM_WEIGHTS_DIR"):
        use(cache, "b", size=2 * shutil.disk_usage(tmp_path).total)
    assert use(cache, "") == "a"


def test_a_broken_download_is_never_taken_for_a_whole_one(tmp_path):
    def broken(folder):
        raise Unavailable("The store is away.")

    (tmp_path / "z.part").mkdir()  # as a killed worker leaves it
    cache = WeightsCache(tmp_path, 300)
    with pytest.raises(Unavailable):
        use(cache, "a", fill=broken)
    assert use(cache, "") == ""
    assert use(cache, "a") == "a"


def test_workers_share_one_download(tmp_path):
    fills = []
    together = threading.Barrier(4)

    def work(_):
        together.wait()
        with borrow(WeightsCache(tmp_path, 300), "a", fill=fills.append) as folder:
            return folder

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(4))) == {tmp_path / "a"}
    assert len(fills) == 1


def test_workers_that_crowd_a_small_cache_always_read_whole_files(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda names: use(WeightsCache(tmp_path, 200), names * 15), ["abc", "cde", "eab", "dbf"]))
    assert len(use(WeightsCache(tmp_path, 200), "g")) == 2
