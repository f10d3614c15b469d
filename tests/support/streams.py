"""The segments of a job's stream, as its playlist and the database list them."""

from urllib.parse import urljoin

import httpx2


def segments_of(stream_url):
    playlist = httpx2.get(stream_url).raise_for_status()
    assert playlist.headers["Access-Control-Allow-Origin"] == "*"
    return playlist.text, [urljoin(stream_url, line) for line in playlist.text.splitlines() if not line.startswith("#")]


def segment_keys(site, job):
    statement = "SELECT key FROM artifacts WHERE job_id = %(id)s AND role = 'stream' ORDER BY part"
    return [row["key"] for row in site.sql(statement, id=job.id)]
