"""Writes an encoded window as a segment of the HLS stream, whose timestamps and counters go on from the one before."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from av.container import OutputContainer

from farm_worker.media import scratch, sound, transport_stream, video
from farm_worker.media.sound import SoundExcerpt

LEAD_SECONDS = 1
"""Room before the first frame for AAC's priming, or the muxer would shift the first segment alone."""
AAC_SAMPLES = 1024
"""In one packet."""
MARGIN_SAMPLES = 3 * AAC_SAMPLES
"""How much of the sound on each side of a segment its packets depend on."""


def write(path: Path, clip: Path, played: range, rate: Fraction, excerpt: SoundExcerpt | None) -> None:
    """Copy a clip's frames, and time them as the frames `played` of the whole video."""
    lead_frames = round(LEAD_SECONDS * rate)
    with scratch.open_container(path, "mpegts") as container, video.open_encoded(clip) as source:
        stream = container.add_stream_from_template(source.streams.video[0], opaque=True)
        sound_packets = _encode_sound(container, excerpt, played, rate, lead_frames / rate) if excerpt else []
        for number, packet in enumerate(video.frame_packets(source), lead_frames + played.start):
            container.mux(video.retimed(packet, stream, number, rate))
        container.mux(sound_packets)
    transport_stream.round_counters(path)


def _encode_sound(
    container: OutputContainer, excerpt: SoundExcerpt, played: range, frame_rate: Fraction, lead_seconds: Fraction
) -> list[Any]:
    """The packets that begin during these frames. They are counted from the video's start, so none overlap."""
    during = sound.span_of(played, frame_rate, excerpt.rate)
    first = during.start // AAC_SAMPLES * AAC_SAMPLES - AAC_SAMPLES
    samples = _mirrored(excerpt, range(first, during.stop + MARGIN_SAMPLES))
    lead = round(lead_seconds * excerpt.rate)
    stream: Any = container.add_stream("aac", excerpt.rate, layout=sound.layout_of(len(samples)))
    packets = [*stream.encode(sound.frame_of(samples, excerpt.rate, lead + first)), *stream.encode()]
    earliest = during.start if during.start else -AAC_SAMPLES  # the very first packet only primes the decoder
    return [packet for packet in packets if earliest <= packet.pts - lead < during.stop]


def _mirrored(excerpt: SoundExcerpt, wanted: range) -> sound.Samples:
    """The wanted samples. Past the excerpt's ends it is mirrored, which is heard less than silence would be."""
    before = max(0, excerpt.start - wanted.start)
    after = max(0, wanted.stop - excerpt.start - excerpt.samples.shape[1])
    samples = np.pad(excerpt.samples, [(0, 0), (before, after)], mode="symmetric")
    skipped = wanted.start - excerpt.start + before
    return samples[:, skipped : skipped + len(wanted)]
