"""Pictures and videos as cameras and editors save them."""

import av
import numpy as np
import pytest
from PIL import Image

from farm.models import presets
from farm.models.plan import make_plan
from farm.spec.card import Continuation
from farm.spec.errors import InvalidRequest
from farm.spec.request import JobRequest
from farm_worker.media.inputs import InputReader
from farm_worker.protocol import Workspace

# Dark on the left and light on the right, so that a turn or a stretch shows.
UPRIGHT = Image.fromarray(np.repeat(np.array([[40] * 32 + [200] * 32], np.uint8), 64, 0))


def read(name, path, history=1, width=64, height=64):
    card = presets.demo_card()
    motion = card.motion.model_copy(update={"continuation": Continuation(style="video", history=history)})
    card = card.model_copy(update={"motion": motion})
    request = JobRequest(prompt="a", width=width, height=height, num_frames=1, inputs={name: "file_1"})
    InputReader(request, make_plan(request, card), card, workspace := Workspace(path.parent)).take(name, path)
    return np.load(workspace.opening(name))


def turned(path):
    (exif := Image.Exif())[0x0112] = 6
    UPRIGHT.rotate(90).save(path, "jpeg", exif=exif, quality=95)


def transparent(path):
    alpha = Image.eval(UPRIGHT, lambda value: 255 - value)
    Image.merge("LA", [Image.new("L", (64, 64), 0), alpha]).save(path, "png")


def wide(path):
    Image.fromarray(np.pad(UPRIGHT, [(0, 0), (32, 32)], constant_values=120)).save(path, "png")


SAVERS = {
    "exif": turned,
    "alpha": transparent,
    "wide": wide,
    "16-bit": lambda path: Image.fromarray(np.asarray(UPRIGHT).astype(np.uint16) * 257).save(path, "png"),
    "cmyk": lambda path: UPRIGHT.convert("CMYK").save(path, "jpeg", quality=95),
    "webp": lambda path: UPRIGHT.save(path, "webp", lossless=True),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_a_picture_reads_like_a_clean_one(tmp_path, kind):
    SAVERS[kind](tmp_path / "input")
    assert np.abs(read("image", tmp_path / "input") - np.asarray(UPRIGHT.convert("RGB"), int)).max() <= 3


def test_a_picture_is_padded_so_that_cropping_the_render_gives_it_back(tmp_path):
    UPRIGHT.resize((50, 40)).save(tmp_path / "input", "png")
    frames = read("image", tmp_path / "input", width=50, height=40)
    assert frames.shape == (1, 64, 64, 3)
    assert np.array_equal(frames[0, 12:52, 7:57, 0], UPRIGHT.resize((50, 40)))


def test_too_many_pixels_are_refused(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "input", "png")
    with pytest.raises(InvalidRequest, match="Scale it down"):
        read("image", tmp_path / "input")


@pytest.mark.parametrize(
    ("container", "codec"), [("mp4", "libx264"), ("matroska", "libx264"), ("mpegts", "libx264"), ("avi", "ffv1")]
)
def test_the_end_of_a_video_is_sampled_at_the_models_rate(tmp_path, container, codec):
    with av.open(tmp_path / "input", "w", container) as output:
        stream = output.add_stream(codec, 24, width=64, height=64)
        for index in range(120):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), 2 * index, np.uint8))))
        output.mux(stream.encode())
    assert read("video", tmp_path / "input", history=4).mean((1, 2, 3)) == pytest.approx([220, 226, 232, 238], abs=2.5)


def test_a_phones_rotation_is_applied(tmp_path):
    with av.open(tmp_path / "input", "w", "mp4") as output:
        stream = output.add_stream("libx264", 24, width=64, height=64)
        stream.set_display_rotation(-90)
        output.mux([*stream.encode(av.VideoFrame.from_image(UPRIGHT.rotate(90).convert("RGB"))), *stream.encode()])
    assert np.abs(read("video", tmp_path / "input") - np.asarray(UPRIGHT.convert("RGB"), int)).mean() < 3
