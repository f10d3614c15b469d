"""Videos as inputs: which frames are taken, how they look, and how little else is decoded."""

import zipfile
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from farm.spec.errors import InvalidRequest
from farm_worker.media import footage
from farm_worker.media.pictures import encode_picture
from tests.support.media import FPS, UPRIGHT, WIDE, brightening, difference_from_upright, read, write_video

HLG = 18
BT2020 = 9
KINDS = {
    "mp4": {"container": "mp4"},
    "matroska": {"container": "matroska"},
    "matroska of no stated length": {"container": "matroska", "options": {"live": "1"}},
    "mpegts": {"container": "mpegts"},
    "avi": {"container": "avi", "codec": "ffv1"},
}


def brightness(frames):
    return [np.mean(frame) for frame in frames]


@pytest.mark.parametrize("kind", KINDS)
def test_either_end_of_a_video_is_sampled_at_the_models_rate(source, kind):
    write_video(source, brightening(120), **KINDS[kind])
    assert brightness(read("video", source, history=4)) == pytest.approx([220, 226, 232, 238], abs=2.5)
    write_video(source, brightening(120), **KINDS[kind])
    assert brightness(read("video", source, history=0, num_frames=5)) == pytest.approx([0, 6, 12, 18, 24], abs=1.5)


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_end_of_a_long_video_is_decoded(source, kind, monkeypatch):
    write_video(source, brightening(100) * 10, rate=FPS, g="30", **KINDS[kind])
    decoded = []
    decode_from = footage._decode_from

    def counted(container, seek_to):
        for frame in decode_from(container, seek_to):
            decoded.append(frame.time)
            yield frame

    monkeypatch.setattr(footage, "_decode_from", counted)
    assert brightness(footage.ending(source, 4, FPS, None)) == pytest.approx([192, 194, 196, 198], abs=2.5)
    assert len(decoded) < 200


def write_one_frame(output, stream, picture):
    output.mux([*stream.encode(av.VideoFrame.from_image(picture.convert("RGB"))), *stream.encode()])


def test_a_phones_rotation_is_applied(source):
    with av.open(source, "w", "mp4") as output:
        stream = output.add_stream("libx264", 24, width=64, height=64)
        stream.set_display_rotation(-90)
        write_one_frame(output, stream, UPRIGHT.rotate(90))
    assert difference_from_upright(read("video", source)).mean() < 3


def test_wide_pixels_are_not_squeezed(source):
    with av.open(source, "w", "mp4") as output:
        stream = output.add_stream("libx264", 24, width=64, height=64)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        write_one_frame(output, stream, WIDE.resize((64, 64)))
    assert difference_from_upright(read("video", source)).mean() < 6


@pytest.mark.slow
def test_a_phones_hdr_white_is_white(source):
    with av.open(source, "w", "mov") as output:
        stream = output.add_stream("libx264", 30, width=256, height=128, pix_fmt="yuv420p10le")
        stream.codec_context.color_trc = HLG
        stream.codec_context.color_primaries = BT2020
        write_one_frame(output, stream, Image.new("L", (256, 128), 191))  # HLG puts white at 75%
    assert read("video", source).min() > 245


def test_a_slow_video_is_held_and_a_short_one_is_refused(source):
    write_video(source, brightening(3), "avi", "ffv1", rate=4)
    frames = read("video", source, history=0, num_frames=6)
    assert brightness(frames) == pytest.approx([0, 0, 2, 2, 4, 4, 4, 4, 4], abs=1)
    write_video(source, brightening(3), rate=4)
    with pytest.raises(InvalidRequest, match=r"It has 6 frames .* renders 7"):
        read("video", source, history=0, num_frames=7)


def zip_as_on_a_mac(path, numbers):
    with zipfile.ZipFile(path, "w") as archive:
        for number in numbers:
            archive.writestr(f"shot/{number}.png", encode_picture(Image.new("L", (64, 64), number), "png"))
            archive.writestr(f"__MACOSX/shot/._{number}.png", b"attributes")


def test_zipped_frames_are_read_in_counting_order(source):
    zip_as_on_a_mac(source, range(12, 0, -1))
    assert brightness(read("video", source, history=4)) == [9, 10, 11, 12]


def test_a_short_zip_gives_the_frames_that_it_has_and_an_empty_one_is_refused(source):
    zip_as_on_a_mac(source, [1, 2])
    assert brightness(read("video", source, history=4)) == [1, 2]
    zip_as_on_a_mac(source, [])
    with pytest.raises(InvalidRequest, match="damaged"):
        read("video", source, history=4)
