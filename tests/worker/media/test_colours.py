"""Colours that a file names by tags, or not at all, against the standards' own formulas."""

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorTrc
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from tests.support.media import read

SRGB = np.array([(255, 255, 255), (128, 128, 128), (220, 40, 40), (40, 200, 60)])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
REFERENCE_WHITE_NITS = 203
BT709_MATRIX = 1
BT601_MATRIX = 6
BT2020_MATRIX = 9


def linear(values):
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def srgb_curve(light):
    return np.where(light <= 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)


def pq_curve(light):
    power = (light * REFERENCE_WHITE_NITS / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def stripes(colours, width=64, height=64):
    """A picture of values from 0 to 1, in 16 bits."""
    row = np.repeat(np.round(colours * 65535).astype(np.uint16), width // len(colours), axis=0)
    return np.tile(row, (height, 1, 1))


def seen(frames):
    width = frames.shape[2]
    return frames[0, 8, width // 8 :: width // 4].astype(int)


LIGHT = linear(SRGB / 255)
SPACES = {
    "Display P3": (srgb_curve(LIGHT @ TO_P3.T), ColorPrimaries.SMPTE432, ColorTrc.IEC61966_2_1),
    "PQ": (pq_curve(LIGHT @ TO_BT2020.T), ColorPrimaries.BT2020, ColorTrc.SMPTE2084),
}


def save_with_ffmpeg(path, container, codec, pixels, matrix, **tags):
    frame = av.VideoFrame.from_ndarray(pixels, "rgb48le")
    names = {BT709_MATRIX: "itu709", BT601_MATRIX: "itu601", BT2020_MATRIX: "bt2020"}
    yuv = frame.reformat(format="yuv420p10le", dst_colorspace=names[matrix], dst_color_range="MPEG")
    with av.open(path, "w", container) as output:
        stream = output.add_stream(codec, 24, {"crf": "1"}, width=yuv.width, height=yuv.height)
        stream.codec_context.pix_fmt = yuv.format.name
        yuv.colorspace = stream.codec_context.colorspace
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(yuv, name, value)
        output.mux([*stream.encode(yuv), *stream.encode()])


def save_tagged(path, kind, pixels, primaries, transfer):
    if kind == "png":
        chunks = PngInfo()
        chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
        Image.fromarray(np.round(pixels / 257).astype(np.uint8)).save(path, "png", pnginfo=chunks)
        return
    codec = "libsvtav1" if kind == "avif" else "libx264"
    tags = {"color_primaries": primaries, "color_trc": transfer, "colorspace": BT2020_MATRIX}
    save_with_ffmpeg(path, kind, codec, pixels, BT2020_MATRIX, **tags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "kind", "name"),
    [("PQ", "avif", "image"), ("Display P3", "png", "image"), ("Display P3", "mov", "video")],
)
def test_tagged_colours_come_out_as_srgb(source, space, kind, name):
    colours, primaries, transfer = SPACES[space]
    save_tagged(source, kind, stripes(colours), primaries, transfer)
    assert seen(read(name, source)) == pytest.approx(SRGB, abs=5)


@pytest.mark.slow
def test_a_phones_hdr_white_is_white(source):
    white = np.full((4, 3), 0.75)  # where HLG puts it
    save_tagged(source, "mov", stripes(white), ColorPrimaries.BT2020, ColorTrc.ARIB_STD_B67)
    assert read("video", source).min() > 245


@pytest.mark.parametrize(
    ("size", "matrix", "tags"),
    [
        ((1280, 720), BT709_MATRIX, {}),
        ((720, 1280), BT709_MATRIX, {}),
        ((640, 480), BT601_MATRIX, {}),
        ((1280, 720), BT601_MATRIX, {"colorspace": BT601_MATRIX}),
    ],
)
def test_video_is_bt709_if_it_is_hd_and_names_no_other_matrix(source, size, matrix, tags):
    save_with_ffmpeg(source, "mp4", "libx264", stripes(SRGB / 255, *size), matrix, **tags)
    frames = read("video", source, width=size[0] // 5, height=size[1] // 5)
    assert seen(frames) == pytest.approx(SRGB, abs=3)
