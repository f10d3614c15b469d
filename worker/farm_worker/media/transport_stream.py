"""Makes MPEG transport streams that were written apart follow on from each other.

The packets of each stream carry a counter of four bits, which must run on from one HLS segment to the next
(RFC 8216, section 3). Segments are written in any order, on any worker. So each gives every stream a multiple of 16
packets, and then starts at 0 and ends at 15.
"""

from collections import Counter
from pathlib import Path

PACKET_BYTES = 188
HEADER_BYTES = 4
COUNTER_VALUES = 16
STARTS_PAYLOAD = 0x40
"""A flag in a packet's second byte. The next two are in its fourth."""
HAS_ADAPTATION = 0x20
HAS_PAYLOAD = 0x10
PES_START = b"\x00\x00\x01"
STUFFING = b"\xff"


def round_counters(path: Path) -> None:
    """Add up to 15 packets to each stream of a file, and number them all again. What they carry stays the same."""
    content = path.read_bytes()
    packets = [content[start : start + PACKET_BYTES] for start in range(0, len(content), PACKET_BYTES)]
    counts = Counter(_stream_id(packet) for packet in packets if packet[3] & HAS_PAYLOAD)
    missing = {stream: -count % COUNTER_VALUES for stream, count in counts.items()}
    numbered: Counter[int] = Counter()
    with path.open("wb") as file:
        for packet in packets:
            stream = _stream_id(packet)
            more = missing.pop(stream, 0) if packet[3] & HAS_PAYLOAD else 0
            for written in _split(packet, more):
                if written[3] & HAS_PAYLOAD:  # a packet with none repeats the last number
                    numbered[stream] += 1
                flags = written[3] & 0xF0 | (numbered[stream] - 1) % COUNTER_VALUES
                file.write(written[:3] + bytes([flags]) + written[HEADER_BYTES:])


def _stream_id(packet: bytes) -> int:
    return int.from_bytes(packet[1:3]) & 0x1FFF


def _split(packet: bytes, more: int) -> list[bytes]:
    """Make `more` extra packets of a stream's first. A table is repeated; picture or sound gives a byte to each."""
    if not more:
        return [packet]
    adaptation = b"\x00"  # no flags
    payload = packet[HEADER_BYTES:]
    if packet[3] & HAS_ADAPTATION:
        length = payload[0]
        adaptation = payload[1 : 1 + length] or adaptation
        payload = payload[1 + length :]
    if not payload.startswith(PES_START):
        return [packet] * (1 + more)
    kept = len(payload) - more
    follow_on = bytes([packet[0], packet[1] & ~STARTS_PAYLOAD, packet[2]])
    rest = [_padded(follow_on, b"\x00", bytes([byte])) for byte in payload[kept:]]
    return [_padded(packet[:3], adaptation, payload[:kept]), *rest]


def _padded(header: bytes, adaptation: bytes, payload: bytes) -> bytes:
    """A packet whose adaptation field is stuffed to fill it."""
    length = PACKET_BYTES - HEADER_BYTES - 1 - len(payload)
    return (
        header + bytes([HAS_ADAPTATION | HAS_PAYLOAD, length]) + adaptation[:length].ljust(length, STUFFING) + payload
    )
