"""Segments that are written apart play as one stream (RFC 8216, section 3)."""

import io
from collections import defaultdict
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
import pytest

from farm_worker.media import segments, video
from farm_worker.media.sound import SoundExcerpt
from tests.support import clips, media


def stream_of(job):
    return b"".join(job.segment(number).read_bytes() for number in range(len(job.plan.windows)))


@pytest.mark.parametrize("file_format", ["mp4", "frames"])
def test_continuity_counters_run_on_from_segment_to_segment(tmp_path, file_format):
    content = stream_of(media.encode_all(media.encoder(tmp_path, file_format)))
    counters = defaultdict(list)
    for packet in np.frombuffer(content, np.uint8).reshape(-1, 188).tolist():
        has_adaptation = packet[3] & 0x20 and packet[4]
        assert packet[0] == 0x47
        assert not (has_adaptation and packet[5] & 0x80), "it should signal no discontinuity"
        if packet[3] & 0x10:
            counters[(packet[1] & 0x1F) << 8 | packet[2]].append(packet[3] & 0x0F)
    assert len(counters) == 5, "three tables, the picture and the sound"
    for numbers in counters.values():
        assert numbers == [index % 16 for index in range(len(numbers))]


def test_timestamps_run_on_with_no_gap_and_no_overlap(tmp_path):
    job = media.encode_all(media.encoder(tmp_path, "mp4"))
    starts = defaultdict(list)
    with av.open(io.BytesIO(stream_of(job))) as stream:
        for packet in stream.demux():
            assert not packet.is_corrupt
            if packet.size:
                starts[packet.stream.type].append(float(packet.pts * packet.time_base))
    for kind, seconds in {"video": 1 / media.FPS, "audio": 1024 / media.SAMPLE_RATE}.items():
        steps = [after - before for before, after in pairwise(starts[kind])]
        assert steps == pytest.approx([seconds] * len(steps), abs=1e-4)
    assert starts["audio"][1] == pytest.approx(starts["video"][0]), "one packet primes the decoder"
    assert starts["audio"][-1] == pytest.approx(starts["video"][-1] + 1 / media.FPS, abs=1024 / media.SAMPLE_RATE)
    assert np.array_equal(clips.decode(stream_of(job)), clips.decode(job.assemble(0)[0].read_bytes()))


@pytest.mark.parametrize("side", [64, 1024], ids=["small frames", "a frame larger than the probe"])
def test_a_segment_whose_sound_comes_long_before_its_frames_has_its_whole_format(tmp_path, side):
    random = np.random.default_rng(0)
    rate = Fraction(1)
    played = range(4)
    frames = random.integers(0, 256, (len(played), side, side, 3), np.uint8)
    samples = random.uniform(-1, 1, (2, len(played) * 48_000)).astype(np.float32)
    video.encode_clip(tmp_path / "clip.ts", frames, rate, video.h264(18), check=lambda: None)
    segments.write(tmp_path / "segment.ts", tmp_path / "clip.ts", played, rate, SoundExcerpt(samples, 48_000, 0))

    with video.open_encoded(tmp_path / "segment.ts") as segment:
        found = segment.streams.video[0].codec_context
        assert (found.width, found.height, found.pix_fmt) == (side, side, "yuv420p")
        assert found.colorspace == video.BT709
        assert found.extradata
