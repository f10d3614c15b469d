"""What a huge or stuck input costs, seen from its job and the next one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from PIL import Image

from farm_worker.media.pictures import encode_picture
from tests.support.attempts import AttemptHarness, Painter
from tests.support.harness import until

pytestmark = pytest.mark.slow


def submit_picture(site, side, file_format):
    picture = encode_picture(Image.new("RGBA", (side, side)), file_format, compress_level=1)
    return site.client.submit("a", inputs={"image": picture})


def test_an_upload_larger_than_the_disk_fails_only_its_own_job(api_only, disk):
    with closing(AttemptHarness(api_only, disk.path)) as harness:
        too_large, _ = harness.finish(submit_picture(api_only, 2000, "bmp"))
        ordinary, _ = harness.finish(submit_picture(api_only, 64, "bmp"))
    assert too_large.error.code == "too_large"
    assert len(too_large.attempts) == 1
    assert ordinary.status == "succeeded"


def running_decoder():
    """It is the child of a watcher, which is the child of a fork server."""
    servers = [child for child in psutil.Process().children() if "farm_worker.media.decoders" in child.cmdline()]
    watchers = [watcher for server in servers for watcher in server.children()]
    return next((decoder for watcher in watchers for decoder in watcher.children()), None)


def test_a_stuck_decoder_is_dead_by_the_time_that_a_deleted_jobs_attempt_ends(api_only, tmp_path):
    job = submit_picture(api_only, 8000, "png")
    with closing(AttemptHarness(api_only, tmp_path)) as harness, ThreadPoolExecutor() as threads:
        attempt = harness.claim(Painter())
        running = threads.submit(attempt.run)
        decoder = until(running_decoder, every=0.01)
        decoder.suspend()
        api_only.client.delete(job)
        attempt.lose()
        running.result()
    assert not decoder.is_running()
    assert list(tmp_path.iterdir()) == []
