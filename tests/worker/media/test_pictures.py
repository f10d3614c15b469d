"""Pictures, as cameras and editors save them."""

import shutil
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps

from farm.spec.errors import InvalidRequest
from farm_worker.media import pictures
from farm_worker.media.decoders.pool import DecoderPool
from farm_worker.media.decoders.watcher import Limits
from tests.support.media import UPRIGHT, WIDE, difference_from_upright, read


def save_deep_colour(path):
    with av.open(path, "w", "image2pipe") as output:
        stream = output.add_stream("png", width=64, height=64, pix_fmt="rgb48be")
        pixels = np.asarray(UPRIGHT.convert("RGB")).astype(np.uint16) * 257
        output.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb48be")), *stream.encode()])


def save_turned(path, file_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    UPRIGHT.rotate(90).save(path, file_format, exif=exif, quality=95)


def save_transparent(path):
    black = Image.new("L", (64, 64), 0)
    Image.merge("LA", [black, ImageOps.invert(UPRIGHT)]).save(path, "png")


SAVERS = {
    "turned jpeg": partial(save_turned, file_format="jpeg"),
    "turned png": partial(save_turned, file_format="png"),
    "turned webp": partial(save_turned, file_format="webp"),
    "turned heic": partial(shutil.copy, Path(__file__).with_name("turned.heic")),
    "alpha": save_transparent,
    "wide": lambda path: WIDE.save(path, "png"),
    "16-bit": lambda path: Image.fromarray(np.asarray(UPRIGHT).astype(np.uint16) * 257).save(path, "png"),
    "cmyk": lambda path: UPRIGHT.convert("CMYK").save(path, "jpeg", quality=95),
    "webp": lambda path: UPRIGHT.save(path, "webp", lossless=True),
    "avif": lambda path: UPRIGHT.save(path, "avif", quality=95),
    "bmp": lambda path: UPRIGHT.save(path, "bmp"),
    "16-bit colour": save_deep_colour,
    "float": lambda path: Image.fromarray(np.asarray(UPRIGHT, np.float32) / 255).save(path, "tiff"),
    "lab": lambda path: UPRIGHT.convert("RGB").convert("LAB").save(path, "tiff"),
    "palette": lambda path: UPRIGHT.convert("RGB").quantize().save(path, "gif"),
    "damaged profile": lambda path: UPRIGHT.convert("RGB").save(path, "png", icc_profile=b"none"),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_a_picture_reads_like_a_clean_one(source, kind):
    SAVERS[kind](source)
    assert difference_from_upright(read("image", source)).max() <= 3


def test_a_picture_is_padded_so_that_cropping_the_render_gives_it_back(source):
    UPRIGHT.resize((50, 40)).save(source, "png")
    frames = read("image", source, width=50, height=40)
    assert frames.shape == (1, 64, 64, 3)
    assert np.array_equal(frames[0, 12:52, 7:57, 0], UPRIGHT.resize((50, 40)))


def test_too_many_pixels_are_refused(source):
    Image.new("1", (9000, 9000)).save(source, "png")
    with pytest.raises(InvalidRequest, match="Scale it down"):
        read("image", source)


@pytest.mark.slow
def test_a_huge_transparent_picture_is_held_in_memory_only_once(source, monkeypatch):
    pool = DecoderPool(Limits(memory_mb=400))  # its pixels take 244
    monkeypatch.setattr("farm_worker.media.inputs.DECODERS", pool)
    Image.new("RGBA", (8000, 8000), (0, 0, 255, 255)).save(source, "png", compress_level=1)
    assert np.all(read("image", source) == [0, 0, 255])
    pool.close()


sides = st.integers(1, 90)


@settings(max_examples=60)
@given(st.tuples(sides, sides), st.tuples(sides, sides))
def test_a_huge_transparent_picture_is_fitted_as_pillow_fits_it(shape, size):
    picture = Image.fromarray(np.random.default_rng(0).integers(100, 200, (*shape, 4), np.uint8))
    fitted = ImageOps.fit(picture, size, Image.Resampling.LANCZOS)
    expected = Image.composite(fitted.convert("RGB"), Image.new("RGB", size, "white"), fitted.getchannel("A"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pictures, "HUGE_PIXELS", 0)
        patch.setattr(pictures, "STRIP_PIXELS", 500)
        assert (
            np.abs(np.asarray(pictures.as_colour(picture, size), int) - expected).max() <= 4
        )  # the two passes may swap


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_colours_are_read_by_the_pictures_profile(source, mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = srgb.replace(b"rXYZ", b"-XYZ").replace(b"bXYZ", b"rXYZ").replace(b"-XYZ", b"bXYZ")
    for profile, expected in [(srgb, [200, 90, 30]), (red_for_blue, [30, 90, 200])]:
        Image.new(mode, (64, 64), (200, 90, 30)).save(source, "png", icc_profile=profile)
        assert list(read("image", source)[0, 0, 0]) == expected
