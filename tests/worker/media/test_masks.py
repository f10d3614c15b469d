"""Masks, still and moving, as editors save them."""

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from farm.spec.errors import InvalidRequest
from farm_worker.workspace import Workspace
from tests.support.media import FPS, read, reader

SIZE = (64, 64)
PHOTO = Image.effect_mandelbrot(SIZE, (-2, -1, 1, 1), 50).convert("RGB")
NOTHING = Image.new("L", SIZE)


def box(*corners):
    place = NOTHING.copy()
    place.paste(255, corners)
    return place


def scribble():
    place = NOTHING.copy()
    ImageDraw.Draw(place).line([(0, 8), (50, 20), (10, 40), (63, 60)], fill=255, width=7)
    return place


def layer(colour, alpha):
    picture = PHOTO.copy() if colour == "photo" else Image.new("RGB", SIZE, colour)
    picture.putalpha(alpha)
    return picture


def painted(colour, place):
    """As most editors save it, with black under the transparent pixels."""
    return Image.composite(Image.new("RGBA", SIZE, colour), Image.new("RGBA", SIZE), place)


def erased(colour, place):
    return layer(colour, ImageOps.invert(place))


RIGHT_HALF = box(32, 0, 64, 64)
MIDDLE = box(16, 16, 48, 48)
STROKES = scribble()
MASKS = {
    "grey": (RIGHT_HALF, RIGHT_HALF),
    "one bit": (RIGHT_HALF.convert("1"), RIGHT_HALF),
    "opaque": (RIGHT_HALF.convert("RGBA"), RIGHT_HALF),
    "a hole in a photo": (erased("photo", RIGHT_HALF), RIGHT_HALF),
    "a hole in a white sheet": (erased("white", MIDDLE), MIDDLE),
    "a hole in a red sheet": (erased("red", RIGHT_HALF), RIGHT_HALF),
    "a subject cut out": (layer("photo", MIDDLE), ImageOps.invert(MIDDLE)),
    "a black silhouette": (layer("black", MIDDLE), ImageOps.invert(MIDDLE)),
    "all erased": (layer("black", NOTHING), ImageOps.invert(NOTHING)),
    "white strokes": (painted("white", STROKES), STROKES),
    "white strokes over hidden white": (layer("white", STROKES), STROKES),
    "white strokes in grey and alpha": (painted("white", STROKES).convert("LA"), STROKES),
    "white strokes in a palette": (painted("white", STROKES).quantize(), STROKES),
    "translucent strokes": (painted((255, 255, 255, 100), STROKES), STROKES),
    "red strokes": (painted("red", STROKES), STROKES),
    "half painted white": (painted("white", RIGHT_HALF), RIGHT_HALF),
    "most painted white": (painted("white", box(2, 2, 62, 62)), box(2, 2, 62, 62)),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_is_white_where_to_repaint(source, kind):
    saved, repainted = MASKS[kind]
    saved.save(source, "png")
    assert np.array_equal(read("mask", source), [repainted.convert("RGB")])


def test_a_mask_takes_its_pictures_size_but_must_have_its_shape(tmp_path, source):
    inputs = reader(tmp_path, ["mask", "image"], width=None, height=None)
    assert inputs.names == ["image", "mask"]
    for name, size in [("image", (80, 40)), ("mask", (40, 20))]:
        RIGHT_HALF.resize(size).save(source, "png")
        inputs.take(name, source)
    assert np.load(Workspace(tmp_path).decoded_input("mask")).shape == (1, 40, 80, 3)
    RIGHT_HALF.save(source, "png")
    with pytest.raises(InvalidRequest, match="another aspect ratio"):
        inputs.take("mask", source)


ALPHA_VIDEOS = {
    "ProRes 4444": ("mov", "prores_ks", "yuva444p10le"),
    "QuickTime Animation": ("mov", "qtrle", "argb"),
    "VP9": ("webm", "libvpx-vp9", "yuva420p"),
    "FFV1": ("matroska", "ffv1", "bgra"),
}
PLACES = [NOTHING, box(8, 8, 24, 24), box(24, 24, 40, 40), NOTHING, box(40, 40, 56, 56)]
"""The first frame, and one later, mark nothing."""


def save_moving(path, kind, frames):
    if kind not in ALPHA_VIDEOS:
        first, *rest = frames
        clears = {"disposal": 2} if kind == "gif" else {}
        first.save(path, kind, append_images=rest, duration=[120, 130, 120, 130, 120], lossless=True, **clears)
        return
    container, codec, pixel_format = ALPHA_VIDEOS[kind]
    with av.open(path, "w", container) as output:
        stream = output.add_stream(codec, FPS, width=64, height=64, pix_fmt=pixel_format)
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), "rgba")))
        output.mux(stream.encode())


def repainted_places(source):
    return read("mask", source, history=0, num_frames=5)[..., 0] > 127


@pytest.mark.parametrize("kind", [*ALPHA_VIDEOS, "webp", "png"])
@pytest.mark.parametrize(("mark", "colour"), [(erased, "photo"), (erased, "white"), (painted, "white")])
def test_a_moving_masks_transparency_is_read_alike_in_every_frame(source, kind, mark, colour):
    save_moving(source, kind, [mark(colour, place) for place in PLACES])
    assert np.array_equal(repainted_places(source), np.array(PLACES) > 127)


def test_an_animated_gif_is_a_moving_mask(source):
    save_moving(source, "gif", PLACES)
    assert np.array_equal(repainted_places(source), np.array(PLACES) > 127)
