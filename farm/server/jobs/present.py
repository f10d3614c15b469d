"""Turns a job's record into the job that users see, with freshly signed links."""

import hmac
import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from farm.server.jobs.records import JobRecord, PublishedFile
from farm.server.storage.bucket import Bucket
from farm.spec.job import FILE_TYPES, Job, Output

UNSAFE_IN_FILE_NAME = re.compile(r"[/\\\x00-\x1f]")


def stream_token(link_secret: str, job_id: str, expires: int) -> str:
    signature = hmac.new(link_secret.encode(), f"{job_id}.{expires}".encode(), "sha256")
    return f"{expires}.{signature.hexdigest()}"


def token_is_valid(link_secret: str, job_id: str, token: str) -> bool:
    parts = re.fullmatch(r"([0-9]{1,12})\.[0-9a-f]{64}", token)
    if parts is None:
        return False
    expires = int(parts[1])
    if expires < time.time():
        return False
    return hmac.compare_digest(token, stream_token(link_secret, job_id, expires))


def file_name(job_id: str, request: dict[str, Any], output: int) -> tuple[str, str]:
    """The stem and the suffix that an output downloads under."""
    suffix, _ = FILE_TYPES[request["format"]]
    stem = UNSAFE_IN_FILE_NAME.sub("_", request["name"] or job_id).removesuffix(suffix)
    if request["n"] > 1:
        stem = f"{stem}-{output}"
    return stem, suffix


def _with_finished_parts_apart(record: JobRecord) -> dict[str, Any]:
    """Of a split job's attempts, only the one that published it is listed as having succeeded, as with any job."""

    def only_finished_a_part(attempt: dict[str, Any]) -> bool:
        has_succeeded = attempt["outcome"] == "succeeded"
        return has_succeeded and datetime.fromisoformat(attempt["finished_at"]) != record.finished_at

    return {
        "attempts": [attempt for attempt in record.attempts if not only_finished_a_part(attempt)],
        "finished_parts": [attempt for attempt in record.attempts if only_finished_a_part(attempt)],
    }


@dataclass(frozen=True)
class Presenter:
    bucket: Bucket
    link_seconds: int
    api_url: str
    link_secret: str

    def job(self, record: JobRecord) -> Job:
        """The record must have its request: see `records.with_request`."""
        request = record.request
        assert request is not None
        progress = record.progress
        if record.loading:
            progress = progress | {"stage": "loading"}
        derived = {
            "request": {name: value for name, value in request.items() if value is not None},
            "metadata": request["metadata"],
            "progress": progress,
            "outputs": [self._output(record, request, file) for file in record.published if file["role"] == "output"],
            "stream_url": self._stream_url(record),
            "preview_url": self._preview_url(record),
        }
        if any(attempt.get("part") is not None for attempt in record.attempts):
            derived |= _with_finished_parts_apart(record)
        return Job.model_validate(vars(record) | derived)

    def _stream_url(self, record: JobRecord) -> str | None:
        if not record.segments:
            return None
        token = stream_token(self.link_secret, record.id, int(time.time()) + self.link_seconds)
        return f"{self.api_url.rstrip('/')}/v1/jobs/{record.id}/stream.m3u8?token={token}"

    def _preview_url(self, record: JobRecord) -> str | None:
        for file in record.published:
            if file["role"] == "preview":
                return self._link(file, f"{record.id}-preview.jpg")
        return None

    def _output(self, record: JobRecord, request: dict[str, Any], output: PublishedFile) -> Output:
        stem, suffix = file_name(record.id, request, output["part"])
        poster_url = None
        for file in record.published:
            if file["role"] == "poster" and file["part"] == output["part"]:
                poster_url = self._link(file, f"{stem}.jpg")
        expires = int(time.time()) + self.bucket.lasting(self.link_seconds)
        return Output(
            **output["facts"],
            url=self._link(output, stem + suffix),
            url_expires_at=datetime.fromtimestamp(expires, UTC),
            poster_url=poster_url,
        )

    def _link(self, file: PublishedFile, filename: str) -> str:
        return self.bucket.link(file["key"], self.link_seconds, filename)
