"""Videos as inputs: which frames are taken, how they look, and how little else is decoded."""

import zipfile
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from farm.spec.errors import InvalidRequest
from farm_worker.media import clips, footage
from farm_worker.media.pictures import encode_picture
from tests.support.media import FPS, WIDE, brightening, difference_from_upright, read, reader, write_video

KINDS = {
    "mp4": {"container": "mp4"},
    "matroska": {"container": "matroska"},
    "matroska of no stated length": {"container": "matroska", "options": {"live": "1"}},
    "mpegts": {"container": "mpegts"},
    "avi": {"container": "avi", "codec": "ffv1"},
    "avi with frames out of order": {"container": "avi"},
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
    decode_from = clips._decode_from

    def counted(*arguments):
        for frame in decode_from(*arguments):
            decoded.append(frame.time)
            yield frame

    monkeypatch.setattr(clips, "_decode_from", counted)
    assert brightness(footage.ending(source, 4, FPS, None)) == pytest.approx([192, 194, 196, 198], abs=2.5)
    assert 0 < len(decoded) < 200


def write_one_frame(output, stream, picture):
    output.mux([*stream.encode(av.VideoFrame.from_image(picture.convert("RGB"))), *stream.encode()])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_each_of_the_eight_orientations_is_shown_upright(source, degrees, mirrored):
    """A display matrix turns the stored picture anticlockwise, and then mirrors it."""
    shown = Image.new("L", (96, 64))
    shown.paste(200, (0, 0, 32, 16))
    stored = (ImageOps.mirror(shown) if mirrored else shown).rotate(-degrees, expand=True)
    with av.open(source, "w", "mp4") as output:
        stream = output.add_stream("libx264", 24, width=stored.width, height=stored.height)
        stream.set_display_rotation(degrees, hflip=mirrored)
        write_one_frame(output, stream, stored)
    assert reader(source.parent, ["video"]).measure("video", source).size == shown.size
    (frame,) = read("video", source, width=96, height=64)
    assert np.abs(frame[..., 0] - np.asarray(shown, int)).mean() < 2


def test_wide_pixels_are_not_squeezed(source):
    with av.open(source, "w", "mp4") as output:
        stream = output.add_stream("libx264", 24, width=64, height=64)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        write_one_frame(output, stream, WIDE.resize((64, 64)))
    assert difference_from_upright(read("video", source)).mean() < 6


def at_the_models_rate(path):
    """The brightness of the frames that FFmpeg's fps filter gives, rounding so as to show what is on the screen."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        graph = av.filter.Graph()
        graph.link_nodes(graph.add_buffer(stream), graph.add("fps", f"{FPS}:round=up"), graph.add("buffersink"))
        graph.configure()
        for frame in [*container.decode(stream), None]:
            graph.push(frame)
        frames = []
        with suppress(av.EOFError):
            while True:
                frames.append(graph.pull().to_ndarray(format="rgb24"))
        return brightness(frames)


def save_animation(path, file_format, delays):
    first, *rest = (Image.new("RGB", (64, 64), (20 * index,) * 3) for index in range(len(delays)))
    first.save(path, file_format, append_images=rest, duration=delays, lossless=True)


DELAYS = {
    "resting at the end": [250, 250, 250, 1250],
    "resting before the end": [250, 1250, 250, 250],
    "quick, then resting": [50] * 10 + [750],
}


@pytest.mark.parametrize("file_format", ["gif", "webp", "png", "avif"])
@pytest.mark.parametrize("pace", DELAYS)
def test_an_animations_frames_are_taken_by_their_times(tmp_path, source, file_format, pace):
    save_animation(tmp_path / "same.gif", "gif", DELAYS[pace])
    expected = at_the_models_rate(tmp_path / "same.gif")
    assert len(expected) == sum(DELAYS[pace]) * FPS / 1000
    save_animation(source, file_format, DELAYS[pace])
    assert brightness(read("video", source, history=8)) == pytest.approx(expected[-8:], abs=2)
    save_animation(source, file_format, DELAYS[pace])
    frames = read("video", source, history=0, num_frames=len(expected))
    assert brightness(frames[: len(expected)]) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
@pytest.mark.parametrize("keyframes_every", ["1", "250"])
def test_a_clip_whose_sound_outlasts_its_picture_ends_with_its_picture(source, container, keyframes_every):
    with av.open(source, "w", container) as output:
        video = output.add_stream("libx264", FPS, {"g": keyframes_every, "crf": "1"}, width=64, height=64)
        audio = output.add_stream("aac", 8000, layout="mono")
        for pixels in brightening(120)[::5]:
            output.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * 9), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        output.mux([*video.encode(), *audio.encode(silence), *audio.encode()])
    expected = at_the_models_rate(source)[-8:]
    assert brightness(read("video", source, history=8)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize(("name", "expected"), [("image", 58), ("last_image", 0)])
def test_a_video_as_a_picture_is_its_last_frame_unless_it_is_to_be_ended_on(source, name, expected):
    write_video(source, brightening(30), "avi", "ffv1")
    assert brightness(read(name, source)) == pytest.approx([expected], abs=1)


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
