"""A file that has lost its end is refused, whichever part of it the job needs."""

import numpy as np
import pytest
from PIL import Image

from farm.spec.errors import InvalidRequest
from farm_worker.media.cut_short import is_cut_short
from tests.support.media import read, write_tone, write_video

NOISE = np.random.default_rng(0).integers(0, 256, (24, 64, 64, 3), np.uint8)
VIDEOS = {
    "mp4": {"options": {"movflags": "faststart"}},
    "mp4 with its index last": {},
    "mp4 in fragments": {"options": {"movflags": "frag_keyframe+empty_moov"}, "g": "6"},
    "matroska": {"container": "matroska"},
    "avi": {"container": "avi"},
    "mpegts": {"container": "mpegts"},
}


def save(path, kind):
    if kind in VIDEOS:
        write_video(path, NOISE, **VIDEOS[kind])
    else:
        first, *rest = map(Image.fromarray, NOISE[:5])
        first.save(path, kind, append_images=rest, duration=120)
    return path.read_bytes()


@pytest.mark.parametrize("kind", [*VIDEOS, "gif", "webp"])
@pytest.mark.parametrize("history", [0, 4], ids=["redrawn", "extended"])
def test_a_video_without_its_last_twentieth_is_refused(source, kind, history):
    whole = save(source, kind)
    read("video", source, history=history)
    source.write_bytes(whole[: len(whole) * 19 // 20])
    with pytest.raises(InvalidRequest, match=r"^inputs.video: It is cut short"):
        read("video", source, history=history)


@pytest.mark.parametrize("kind", ["mp4", "matroska", "avi", "gif", "webp"])
def test_any_cut_shows_and_a_trailer_is_no_cut(source, kind):
    whole = save(source, kind)
    for length in np.random.default_rng(0).integers(2000, len(whole) - 100, 20):
        source.write_bytes(whole[:length])
        assert is_cut_short(source), length
    source.write_bytes(whole + b"A camera's own notes. " * 3)
    assert not is_cut_short(source)


def test_a_sound_that_is_cut_short_is_refused(source):
    write_tone(source)
    source.write_bytes(source.read_bytes()[:-1000])
    with pytest.raises(InvalidRequest, match=r"^inputs.audio: It is cut short"):
        read("audio", source)
