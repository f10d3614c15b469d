"""VACE, given a video and a mask, repaints that video as its pipeline does."""

import numpy as np
import pytest
from PIL import Image

from farm.spec.errors import InvalidRequest
from farm.spec.plan import make_plan
from farm.spec.request import JobRequest
from farm.spec.resolve import resolve
from farm_worker.media.inputs import InputReader
from farm_worker.workspace import Workspace
from tests.support import clips, tiny

pytestmark = pytest.mark.slow

JOB = {"prompt": "a red circle", "width": 32, "height": 32, "num_frames": 5, "num_inference_steps": 2}
VIDEO = [Image.fromarray(frame) for frame in np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)]
MOVING_MASK = [Image.fromarray(np.uint8(255) * (np.indices((32, 32))[1] > 6 * index)) for index in range(5)]
MASKS = [("png", MOVING_MASK[2:3]), ("gif", MOVING_MASK[2:3]), ("gif", MOVING_MASK)]


def read_as_the_worker_does(folder, card, files):
    request = resolve(JobRequest(**JOB, inputs=dict.fromkeys(files, "file_1")), card)
    workspace = Workspace(folder)
    reader = InputReader(request, make_plan(request, card), card, workspace, account=1, check=lambda: None)
    for name in reader.names:
        file_format, (first, *rest) = files[name]
        first.save(folder / "source", file_format, append_images=rest, duration=100)
        reader.take(name, folder / "source")
    return {name: np.load(workspace.decoded_input(name)) for name in files}


def test_a_still_or_a_moving_mask_repaints_as_in_plain_diffusers(harness_of, tmp_path):
    harness, folder = harness_of(tiny.vace, fps=10)
    for file_format, mask in MASKS:
        inputs = read_as_the_worker_does(tmp_path, harness.card, {"video": ("png", VIDEO), "mask": (file_format, mask)})
        whole_mask = mask if len(mask) > 1 else mask * len(VIDEO)
        expected = clips.plain(folder, 0, **JOB, video=VIDEO, mask=whole_mask)
        assert np.array_equal(harness.render(**JOB, inputs=inputs, quality="exact"), expected)

    for names in (["mask"], ["mask", "image"]):
        with pytest.raises(InvalidRequest, match=r"^inputs"):
            resolve(JobRequest(**JOB, inputs=dict.fromkeys(names, "file_1")), harness.card)
