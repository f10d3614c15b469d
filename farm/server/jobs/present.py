"""Turns a job's record into the job that users see, with freshly signed links."""

import hmac
import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from farm.server.db import Row
from farm.server.storage.bucket import Bucket
from farm.spec.job import FILE_TYPES, Job, Output


def stream_token(link_secret: str, job_id: str, expires: int) -> str:
    return f"{expires}.{hmac.new(link_secret.encode(), f'{job_id}.{expires}'.encode(), 'sha256').hexdigest()}"


def token_is_valid(link_secret: str, job_id: str, token: str) -> bool:
    parts = re.fullmatch(r"([0-9]{1,12})\.[0-9a-f]{64}", token)
    if parts is None or int(parts[1]) < time.time():
        return False
    return hmac.compare_digest(token, stream_token(link_secret, job_id, int(parts[1])))


@dataclass(frozen=True)
class Presenter:
    bucket: Bucket
    link_seconds: int
    api_url: str
    link_secret: str

    def job(self, record: Row) -> Job:
        request, job_id = record["request"], record["id"]
        stream_url = None
        if record["segments"]:
            token = stream_token(self.link_secret, job_id, int(time.time()) + self.link_seconds)
            stream_url = f"{self.api_url.rstrip('/')}/v1/jobs/{job_id}/stream.m3u8?token={token}"
        preview = next((file["key"] for file in record["published"] if file["role"] == "preview"), None)
        derived = {
            "request": {name: value for name, value in request.items() if value is not None},
            "metadata": request["metadata"],
            "progress": record["progress"] | ({"stage": "loading"} if record["loading"] else {}),
            "outputs": [self._output(record, file) for file in record["published"] if file["role"] == "output"],
            "stream_url": stream_url,
            "preview_url": preview and self.bucket.link(preview, self.link_seconds, f"{job_id}-preview.jpg"),
        }
        return Job(**record | derived)

    def _output(self, record: Row, file: Row) -> Output:
        request = record["request"]
        suffix = FILE_TYPES[request["format"]][0]
        stem = re.sub(r"[/\\\x00-\x1f]", "_", request["name"] or record["id"]).removesuffix(suffix)
        stem += f"-{file['part']}" if request["n"] > 1 else ""
        posters = (p["key"] for p in record["published"] if p["role"] == "poster" and p["part"] == file["part"])
        poster = next(posters, None)
        return Output(
            **file["facts"],
            url_expires_at=datetime.fromtimestamp(int(time.time()) + self.bucket.lasting(self.link_seconds), UTC),
            url=self.bucket.link(file["key"], self.link_seconds, stem + suffix),
            poster_url=poster and self.bucket.link(poster, self.link_seconds, f"{stem}.jpg"),
        )
