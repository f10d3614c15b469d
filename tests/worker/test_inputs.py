"""Pictures, masks, videos, sound and tensors, as cameras and editors save them."""

import io
import shutil
import zipfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image, ImageCms

from farm.models import presets
from farm.spec import limits
from farm.spec.card import Continuation, Sound
from farm.spec.errors import InvalidRequest
from farm.spec.plan import make_plan
from farm.spec.request import JobRequest
from farm_worker.media.inputs import InputReader
from farm_worker.protocol import Workspace

# Dark on the left and light on the right, so that a turn or a stretch shows.
UPRIGHT = Image.fromarray(np.repeat(np.array([[40] * 32 + [200] * 32], np.uint8), 64, 0))
HLG, BT2020 = 18, 9
KINDS = {"image": "image", "video": "video", "mask": "mask", "audio": "audio", "latents": "tensor"}


def reader(folder, names, history=1, width=64, height=64, num_frames=1):
    """For a model of 8 frames a second. With no history, it doesn't continue from frames."""
    card = presets.demo_card()
    continuation = Continuation(style="video", history=history) if history else None
    motion = card.motion.model_copy(update={"continuation": continuation, "min_frames": 1, "frame_step": 4, "fps": 8})
    sound = Sound(sample_rate=16000, seconds=1, most_seconds=None)
    card = card.model_copy(update={"motion": motion, "input_kinds": KINDS, "sound": sound})
    inputs = dict.fromkeys(names, "file_1")
    request = JobRequest(prompt="a", width=width, height=height, num_frames=num_frames, inputs=inputs)
    return InputReader(request, make_plan(request, card), card, Workspace(folder))


def read(name, path, **options):
    reader(path.parent, [name], **options).take(name, path)
    return np.load(Workspace(path.parent).opening(name))


def counting(path, container="mp4", codec="libx264", rate=24, frames=120):
    """Each frame is two levels lighter than the last."""
    with av.open(path, "w", container) as output:
        stream = output.add_stream(codec, rate, width=64, height=64)
        for index in range(frames):
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), 2 * index, np.uint8))))
        output.mux(stream.encode())


def deep_colour(path):
    with av.open(path, "w", "image2pipe") as output:
        stream = output.add_stream("png", width=64, height=64, pix_fmt="rgb48be")
        pixels = np.asarray(UPRIGHT.convert("RGB")).astype(np.uint16) * 257
        output.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb48be")), *stream.encode()])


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
    "avif": lambda path: UPRIGHT.save(path, "avif", quality=95),
    "turned heic": lambda path: shutil.copy(Path(__file__).with_name("turned.heic"), path),
    "16-bit colour": deep_colour,
    "float": lambda path: Image.fromarray(np.asarray(UPRIGHT, np.float32) / 255).save(path, "tiff"),
    "lab": lambda path: UPRIGHT.convert("RGB").convert("LAB").save(path, "tiff"),
    "palette": lambda path: UPRIGHT.convert("RGB").quantize().save(path, "gif"),
    "damaged profile": lambda path: UPRIGHT.convert("RGB").save(path, "png", icc_profile=b"none"),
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
def test_either_end_of_a_video_is_sampled_at_the_models_rate(tmp_path, container, codec):
    counting(tmp_path / "input", container, codec)
    assert read("video", tmp_path / "input", history=4).mean((1, 2, 3)) == pytest.approx([220, 226, 232, 238], abs=2.5)
    counting(tmp_path / "input", container, codec)
    frames = read("video", tmp_path / "input", history=0, num_frames=5)
    assert frames.mean((1, 2, 3)) == pytest.approx([0, 6, 12, 18, 24], abs=1.5)


def test_a_phones_rotation_is_applied(tmp_path):
    with av.open(tmp_path / "input", "w", "mp4") as output:
        stream = output.add_stream("libx264", 24, width=64, height=64)
        stream.set_display_rotation(-90)
        output.mux([*stream.encode(av.VideoFrame.from_image(UPRIGHT.rotate(90).convert("RGB"))), *stream.encode()])
    assert np.abs(read("video", tmp_path / "input") - np.asarray(UPRIGHT.convert("RGB"), int)).mean() < 3


def test_a_slow_video_is_held_and_a_short_one_is_refused(tmp_path):
    counting(path := tmp_path / "input", "avi", "ffv1", rate=4, frames=3)
    frames = read("video", path, history=0, num_frames=6)
    assert frames.mean((1, 2, 3)) == pytest.approx([0, 0, 2, 2, 4, 4, 4, 4, 4], abs=1)
    counting(path, rate=4, frames=3)
    with pytest.raises(InvalidRequest, match=r"It has 6 frames .* renders 7"):
        read("video", path, history=0, num_frames=7)


def test_frames_zipped_on_a_mac_are_read_in_counting_order(tmp_path):
    with zipfile.ZipFile(tmp_path / "input", "w") as archive:
        for number in range(12, 0, -1):
            Image.new("L", (64, 64), number).save(png := io.BytesIO(), "png")
            archive.writestr(f"shot/{number}.png", png.getvalue())
            archive.writestr(f"__MACOSX/shot/._{number}.png", b"attributes")
    assert list(read("video", tmp_path / "input", history=4)[:, 0, 0, 0]) == [9, 10, 11, 12]


def test_a_phones_hdr_white_is_white(tmp_path):
    with av.open(tmp_path / "input", "w", "mov") as output:
        stream = output.add_stream("libx264", 30, width=256, height=128, pix_fmt="yuv420p10le")
        stream.codec_context.color_trc, stream.codec_context.color_primaries = HLG, BT2020
        paper = av.VideoFrame.from_ndarray(np.full((128, 256, 3), 191, np.uint8))  # HLG puts white at 75%
        output.mux([*stream.encode(paper), *stream.encode()])
    assert read("video", tmp_path / "input").min() > 245


def test_wide_pixels_are_not_squeezed(tmp_path):
    with av.open(tmp_path / "input", "w", "mp4") as output:
        stream = output.add_stream("libx264", 24, width=64, height=64)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        squeezed = Image.fromarray(np.pad(UPRIGHT, [(0, 0), (32, 32)], constant_values=120)).resize((64, 64))
        output.mux([*stream.encode(av.VideoFrame.from_image(squeezed.convert("RGB"))), *stream.encode()])
    assert np.abs(read("video", tmp_path / "input") - np.asarray(UPRIGHT.convert("RGB"), int)).mean() < 6


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_colours_are_read_by_the_pictures_profile(tmp_path, mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"-XYZ").replace(b"bXYZ", b"rXYZ").replace(b"-XYZ", b"bXYZ")
    for profile, expected in [(srgb, [200, 90, 30]), (swapped, [30, 90, 200])]:
        Image.new(mode, (64, 64), (200, 90, 30)).save(tmp_path / "input", "png", icc_profile=profile)
        assert list(read("image", tmp_path / "input")[0, 0, 0]) == expected


RIGHT = UPRIGHT.point(lambda value: 255 * (value > 128))
PHOTO = Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 50)
MASKS = {
    "grey": RIGHT,
    "one bit": RIGHT.convert("1"),
    "opaque": RIGHT.convert("RGBA"),
    "erased": Image.merge("RGBA", [PHOTO, PHOTO, PHOTO, RIGHT.point(lambda value: 255 - value)]),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_is_white_where_to_repaint(tmp_path, kind):
    MASKS[kind].save(tmp_path / "input", "png")
    assert np.array_equal(read("mask", tmp_path / "input")[0], RIGHT.convert("RGB"))


def test_a_mask_takes_its_pictures_size_but_must_have_its_shape(tmp_path):
    taker, path = reader(tmp_path, ["mask", "image"], width=None, height=None), tmp_path / "input"
    for name, size in zip(taker.names, [(80, 40), (40, 20)], strict=True):
        RIGHT.resize(size).save(path, "png")
        taker.take(name, path)
    assert np.load(Workspace(tmp_path).opening("mask")).shape == (1, 40, 80, 3)
    RIGHT.save(path, "png")
    with pytest.raises(InvalidRequest, match="another aspect ratio"):
        taker.take("mask", path)


def tone(path, container, codec, layout, seconds=1):
    with av.open(path, "w", container) as output:
        stream = output.add_stream(codec, 44100, layout=layout)
        wave = np.sin(np.arange(44100 * seconds) / 44100 * 2 * np.pi * 440).astype(np.float32) / 4
        frame = av.AudioFrame.from_ndarray(np.stack([wave] * stream.channels), "fltp", layout)
        frame.sample_rate, frame.pts = 44100, 0
        output.mux([*stream.encode(frame), *stream.encode()])


@pytest.mark.parametrize(
    ("container", "codec", "layout", "channels"),
    [
        ("wav", "pcm_s24le", "mono", 1),
        ("flac", "flac", "5.1", 2),
        ("mp3", "mp3", "stereo", 2),
        ("mp4", "aac", "mono", 1),
    ],
)
def test_sound_is_resampled_and_keeps_its_pitch(tmp_path, container, codec, layout, channels):
    tone(tmp_path / "input", container, codec, layout)
    samples = read("audio", tmp_path / "input")
    assert (samples.dtype, *samples.shape) == (np.float32, channels, pytest.approx(16000, abs=500))
    assert np.abs(np.fft.rfft(samples[0], 16000)).argmax() == 440


def test_too_long_a_sound_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "INPUT_SECONDS", 1)
    tone(tmp_path / "input", "wav", "pcm_s16le", "mono", seconds=2)
    with pytest.raises(InvalidRequest, match="Cut it"):
        read("audio", tmp_path / "input")


def test_tensors_arrive_untouched(tmp_path):
    (tmp_path / "input").write_bytes(content := safetensors.numpy.save({"latents": np.ones((1, 4), np.float16)}))
    reader(tmp_path, ["latents"]).take("latents", tmp_path / "input")
    assert Workspace(tmp_path).tensors("latents").read_bytes() == content


@pytest.mark.parametrize("name", KINDS)
def test_a_file_that_is_empty_or_of_another_kind_is_refused_by_name(tmp_path, name):
    for content in (b"", b"Some notes on the shot.\n" * 9):
        (tmp_path / "input").write_bytes(content)
        with pytest.raises(InvalidRequest, match=f"^inputs.{name}: It is"):
            read(name, tmp_path / "input")
