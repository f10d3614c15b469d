"""A redone scene that ends where the next one began keeps what follows."""

import errno
import resource
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from farm import FarmError
from farm.server.storage.ledger import StoredObject
from farm_worker.media.pictures import encode_picture
from farm_worker.supervisor.attempt.inputs import InputFetcher
from farm_worker.workspace import Workspace
from tests.support import clips, small_files, tiny
from tests.support.films import picture

pytestmark = pytest.mark.slow

REQUEST = {"model": "tiny", "width": 32, "height": 32, "num_inference_steps": 2, "quality": "exact", "format": "frames"}
FIRST = {"prompt": "red", "seconds": 0.5, "image": small_files.data_url(picture(50))}
SECOND = {"prompt": "green", "seconds": 0.5}
THIRD = {"prompt": "blue", "seconds": 1}
REDONE = SECOND | {"prompt": "white", "rejoin": True}


def test_the_scenes_after_it_are_kept_in_this_job_and_in_the_next(harness, renderer_of):
    client = harness.site.client
    renderer = renderer_of(tiny.wan_i2v, window=9, fps=16)
    earlier, _ = renderer.finish(client.submit(**REQUEST, scenes=[FIRST, SECOND, THIRD]))
    before = clips.frames_of(earlier)

    changed, rendered = renderer.finish(client.submit(**REQUEST, scenes=[FIRST, REDONE, THIRD], reuse=earlier))

    assert rendered == [1]
    after = clips.frames_of(changed)
    assert np.array_equal(after[:8], before[:8])
    assert np.array_equal(after[16:], before[16:])
    ending = SECOND | {"prompt": "white", "last_image": encode_picture(Image.fromarray(before[15]), "png")}
    told, _ = renderer.finish(client.submit(**REQUEST, scenes=[FIRST, ending], reuse=earlier))
    assert np.array_equal(after[:16], clips.frames_of(told))

    assert renderer.finish(client.submit(**REQUEST, scenes=[FIRST, REDONE, THIRD], reuse=changed))[1] == []
    other_steps = REQUEST | {"num_inference_steps": 1}
    _, rendered = renderer.finish(client.submit(**other_steps, scenes=[FIRST, REDONE, THIRD], reuse=changed))
    assert rendered == [0, 1, 2, 3]

    with pytest.raises(FarmError, match="Give `reuse`"):
        client.submit(**REQUEST, scenes=[FIRST, REDONE, THIRD])
    with pytest.raises(FarmError, match="No scene of the reused job"):
        client.submit(**REQUEST, scenes=[FIRST, REDONE, THIRD | {"prompt": "black"}], reuse=earlier)
    orphan = client.submit(**REQUEST, scenes=[FIRST, REDONE, THIRD], reuse=changed)
    client.delete(changed)
    client.delete(earlier)
    harness.sweep()
    assert np.array_equal(clips.frames_of(renderer.finish(orphan)[0]), after)


@pytest.mark.parametrize(
    ("scenes", "cause"),
    [
        ([FIRST, REDONE], "No scene carries on"),
        ([FIRST, REDONE, THIRD | {"cut": True}], "No scene carries on"),
        ([FIRST, REDONE, THIRD], "demo"),
    ],
    ids=["at the end", "before a cut", "a model that can't end on a frame"],
)
def test_a_scene_that_cannot_rejoin_is_refused(harness, scenes, cause):
    client = harness.site.client
    earlier = client.submit(scenes=[FIRST, SECOND, THIRD])
    with pytest.raises(FarmError, match=cause, check=lambda error: error.param == "scenes.1.rejoin"):
        client.submit(scenes=scenes, reuse=earlier)


def test_frames_to_rejoin_that_the_disk_cuts_short_keep_the_errno(tmp_path):
    """Without it, the worker's full disk would be blamed on the job."""
    tail = np.zeros((1, 64, 64, 3), np.uint8)

    def download(stored, path):
        with path.open("wb") as file:
            np.savez_compressed(file, tail=tail)

    reader = SimpleNamespace(rendered_size=(64, 64))
    fetcher = InputFetcher(None, reader, Workspace(tmp_path), None, SimpleNamespace(download=download), None)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, check=lambda error: error.errno == errno.EFBIG):
            fetcher._fetch_rejoined(0, StoredObject("carry"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
