"""Sound as an input."""

import numpy as np
import pytest

from farm.spec import limits
from farm.spec.errors import InvalidRequest
from tests.support.media import SAMPLE_RATE, read, write_tone


@pytest.mark.parametrize(
    ("container", "codec", "layout", "channels"),
    [
        ("wav", "pcm_s24le", "mono", 1),
        ("flac", "flac", "5.1", 2),
        ("mp3", "mp3", "stereo", 2),
        ("mp4", "aac", "mono", 1),
    ],
)
def test_sound_is_resampled_and_keeps_its_pitch(source, container, codec, layout, channels):
    write_tone(source, container, codec, layout)
    samples = read("audio", source)
    assert samples.dtype == np.float32
    assert samples.shape == (channels, pytest.approx(SAMPLE_RATE, abs=500))
    assert np.abs(np.fft.rfft(samples[0], SAMPLE_RATE)).argmax() == 440


def test_too_long_a_sound_is_refused(source):
    write_tone(source, seconds=limits.INPUT_SECONDS + 1, rate=2000)
    with pytest.raises(InvalidRequest, match="Cut it"):
        read("audio", source)
