"""A file that can never fit the scratch disk fails its job. A disk that is full for now says so."""

import errno
import resource
from contextlib import contextmanager

import pytest
from PIL import Image

from farm.server.outbound import http
from farm.server.outbound.policy import Policy
from farm.spec.errors import FarmError
from farm_worker.media import scratch
from tests.support import media
from tests.support.harness import Receiver

MIB = 2**20
PAGE = 4096


@pytest.fixture
def workspace(disk):
    path = disk.path / "attempt"
    path.mkdir()
    return path


@contextmanager
def raises_too_large():
    with pytest.raises(FarmError, match=r"^inputs\.\w+: .* scratch disk") as caught:
        yield
    assert caught.value.code == "too_large"


@contextmanager
def raises_disk_full():
    with pytest.raises(OSError, match="No space") as caught:
        yield
    assert caught.value.errno == errno.ENOSPC


def download(answer, workspace):
    def require_room(size):
        scratch.require_room(workspace, size, "inputs.video")

    with Receiver(answer) as server:
        http.download(Policy(["127.0.0.1"]), server.url, workspace / "input", 99 * MIB, 30, lambda: None, require_room)


def test_a_url_larger_than_the_disk_is_refused_before_a_byte_is_written(workspace):
    with raises_too_large():
        download(lambda request: request.reply(200, bytes(5 * MIB)), workspace)
    assert list(workspace.iterdir()) == []


def test_a_url_of_unknown_size_is_refused_once_it_has_outgrown_the_disk(workspace):
    with raises_too_large():
        download(lambda request: request.reply(200, bytes(5 * MIB), Content_Length=None), workspace)


@pytest.mark.parametrize("announced", [MIB, None])
def test_a_url_that_would_fit_an_emptier_disk_is_not_blamed(disk, workspace, announced):
    disk.fill(leave=MIB // 2)
    with raises_disk_full():
        download(lambda request: request.reply(200, bytes(MIB), Content_Length=announced), workspace)


def test_an_input_that_decodes_to_more_than_the_disk_is_refused_before_it_is_written(workspace):
    source = workspace / "input"
    media.write_video(source, media.brightening(60))
    with raises_too_large():
        media.read("video", source, history=0, num_frames=9, width=512, height=512)
    assert list(workspace.iterdir()) == [source]


def test_an_input_over_the_limit_on_a_files_size_is_too_large(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 * MIB, before[1]))
    try:
        with raises_too_large():
            scratch.require_room(tmp_path, 101 * MIB, "inputs.video")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


WRITERS = {
    "image": lambda path: Image.new("RGB", (64, 64)).save(path, "png"),
    "video": lambda path: media.write_video(path, media.brightening(9)),
    "audio": media.write_tone,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("left", [0, 3 * PAGE], ids=["nothing", "a picture less its header"])
def test_an_input_on_a_full_disk_reports_the_disk(disk, workspace, name, left):
    WRITERS[name](workspace / "input")
    disk.fill(leave=left)
    with raises_disk_full():
        media.read(name, workspace / "input")


@pytest.mark.parametrize("file_format", ["mp4", "mov", "frames", "wav", "png", "jpeg", "webp"])
def test_wherever_the_disk_fills_an_output_is_whole_or_the_error_says_why(disk, workspace, file_format):
    job = media.encoder(workspace, file_format)
    _, undisturbed, _ = media.encode_all(job).assemble(0)
    last_window = job.plan.total_windows - 1
    pages = undisturbed.bytes // PAGE
    endings = set()
    for left in sorted({0, 1, 2, 3, pages // 4, *range(max(0, pages - 1), pages + 4), 3 * pages + 20}):
        for pattern in ("output-*", "poster-*", f"window-{last_window}.*"):
            for path in workspace.glob(pattern):
                path.unlink()
        disk.free()
        media.render(job, last_window)
        try:
            disk.fill(leave=left * PAGE)
            job.encode(last_window)
            disk.fill(leave=left * PAGE)
            _, facts, poster = job.assemble(0)
        except OSError as error:
            endings.add(error.errno)
        else:
            endings.add(facts.sha256)
            if poster:
                Image.open(poster).load()
    assert endings == {errno.ENOSPC, undisturbed.sha256}
