"""A playlist is the same whatever its pages."""

import httpx2

from farm_api.playlist import PAGE_SEGMENTS
from tests.support.fake_worker import FakeWorker

COPY_SEGMENT = """
INSERT INTO artifacts (job_id, role, part, position, key, facts)
SELECT %(job)s, 'stream', part, 0, %(key)s, '{"seconds": 2, "longest": 2.125, "continuous": true}'
FROM generate_series(0, %(last)s) part RETURNING part"""


def test_a_long_playlist_lists_each_segment_once_and_ends_with_its_job(api_only):
    fake_worker = FakeWorker(api_only)
    job_id = fake_worker.submit()
    segment = fake_worker.upload(fake_worker.claim(), "stream")
    count = 2 * PAGE_SEGMENTS
    api_only.sql(COPY_SEGMENT, job=job_id, key=segment.key, last=count - 1)
    url = api_only.client.get(job_id).stream_url

    lines = httpx2.get(url).text.splitlines()
    addresses = [line.partition("?")[0] for line in lines if not line.startswith("#")]
    assert addresses == [f"segments/{part}.ts" for part in range(count)]
    assert "#EXT-X-TARGETDURATION:3" in lines
    assert "#EXT-X-ENDLIST" not in lines
    assert "#EXT-X-DISCONTINUITY" not in lines

    api_only.client.cancel(job_id)
    assert httpx2.get(url).text.splitlines() == [*lines, "#EXT-X-ENDLIST"]


def test_the_seams_of_segments_that_an_earlier_release_stored_are_marked(api_only):
    fake_worker = FakeWorker(api_only)
    job_id = fake_worker.submit()
    segment = fake_worker.upload(fake_worker.claim(), "stream")
    api_only.sql(COPY_SEGMENT, job=job_id, key=segment.key, last=3)
    api_only.sql("UPDATE artifacts SET facts = facts - 'continuous' WHERE part < 2 RETURNING part")

    entries = httpx2.get(api_only.client.get(job_id).stream_url).text.split("#EXTINF")[:-1]
    assert [before.endswith("#EXT-X-DISCONTINUITY\n") for before in entries] == [False, True, True, False]
