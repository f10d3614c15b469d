"""A long video's HLS playlist (RFC 8216)."""

import math
from collections.abc import Iterator

from flask import Response

from farm.server.db import Tx
from farm.server.jobs import browse
from farm.server.jobs.browse import Segment
from farm_api.context import farm
from farm_api.paging import in_pages
from farm_api.replies import streamed

PAGE_SEGMENTS = 2000

# With EXT-X-MEDIA-SEQUENCE, Chromium's own player would treat this as a broadcast: it would fail on
# fewer than three segments, skip to the newest, and refuse to seek. Without it, it plays all that
# there is so far.
HEADER = """#EXTM3U
#EXT-X-VERSION:3
#EXT-X-TARGETDURATION:{target_seconds}
#EXT-X-PLAYLIST-TYPE:EVENT
#EXT-X-INDEPENDENT-SEGMENTS
#EXT-X-START:TIME-OFFSET=0
"""


def playlist_reply(job_id: str, token: str, *, ended: bool) -> Response:
    """Reply with a job's playlist. Read `ended` first, so that a playlist which ends has every segment."""
    return streamed(_lines(job_id, token, ended=ended), content_type="application/vnd.apple.mpegurl")


def _lines(job_id: str, token: str, *, ended: bool) -> Iterator[bytes]:
    def read_page(tx: Tx, last: Segment | None, limit: int) -> list[Segment]:
        return browse.segments(tx, job_id, last, limit)

    with farm().db.read() as tx:
        longest = browse.longest_segment_seconds(tx, job_id)
    yield HEADER.format(target_seconds=math.ceil(longest or 1)).encode()
    previous = None
    for segment in in_pages(read_page, PAGE_SEGMENTS):
        if previous and not (previous.continuous and segment.continuous):
            yield b"#EXT-X-DISCONTINUITY\n"
        previous = segment
        yield f"#EXTINF:{segment.seconds:.6f},\nsegments/{segment.part}.ts?token={token}\n".encode()
    if ended:
        yield b"#EXT-X-ENDLIST\n"
