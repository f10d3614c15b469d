"""Key frames for a film, and its stream read back."""

import io
from urllib.parse import urljoin

import httpx2
from PIL import Image


def picture(grey):
    content = io.BytesIO()
    Image.new("RGB", (128, 128), (grey,) * 3).save(content, "png")
    return content.getvalue()


def segment_urls(job):
    lines = httpx2.get(job.stream_url).text.splitlines()
    return [urljoin(job.stream_url, line) for line in lines if not line.startswith("#")]


def whole_stream(job):
    return b"".join(httpx2.get(url).content for url in segment_urls(job))
