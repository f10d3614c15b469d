"""S3, reduced to the calls that the farm makes."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import parse_qs, quote

import boto3
import structlog
from boto3.exceptions import RetriesExceededError
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from urllib3.exceptions import HTTPError

from farm.server.settings import Settings
from farm.spec.errors import NotFound, SetupError, Unavailable

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

PASSING = ("RequestTimeout", "NoSuchUpload", "OperationAborted", "IncompleteBody", "ExpiredToken")
"""Refusals that a second try may get past."""

log = structlog.get_logger()


@dataclass(frozen=True)
class Outage:
    since: float
    """By `time.monotonic`."""
    cause: str


def _client(session: boto3.Session, endpoint: str | None) -> "S3Client":
    config = Config(
        signature_version="s3v4",
        s3={"addressing_style": "path" if endpoint else "auto"},
        # Stores other than AWS reject the checksum trailers that boto3 sends by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        proxies={} if (endpoint or "").startswith("http://127.0.0.1:") else None,
        connect_timeout=3,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=64,
    )
    return session.client("s3", endpoint_url=endpoint, config=config)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except NoCredentialsError:
        raise SetupError("There are no S3 credentials. Set FARM_S3_ACCESS_KEY and FARM_S3_SECRET_KEY.") from None
    except ClientError as error:
        code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
        if code in ("NoSuchKey", "404"):
            raise NotFound("An object is missing from the bucket.") from None
        if status < 500 and status != 429 and code not in PASSING:
            raise SetupError(f"The object store refused a request ({code}). Check the FARM_S3_* settings.") from None
        raise Unavailable(f"The object store is unavailable ({code}). Try again shortly.") from None
    except (BotoCoreError, RetriesExceededError, HTTPError) as error:  # a body's TLS errors are urllib3's own
        raise Unavailable(f"The object store is unavailable ({type(error).__name__}). Try again shortly.") from None


class Bucket:
    def __init__(self, settings: Settings) -> None:
        self._name = settings.s3_bucket
        self._prefix = settings.s3_prefix.strip("/")
        secret = settings.s3_secret_key.get_secret_value() if settings.s3_secret_key else None
        self._session = boto3.Session(settings.s3_access_key, secret, region_name=settings.s3_region)
        self._s3 = _client(self._session, settings.s3_endpoint)
        self._public, self._on_aws = settings.s3_public_endpoint, not settings.s3_endpoint
        self.outage: Outage | None = None
        """Set while the latest call found the store away, or was refused."""

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Turns boto3's errors into the farm's, and keeps `outage` true."""
        try:
            with _translated():
                yield
        except (Unavailable, SetupError) as error:
            self._note_failure(error.message)
            raise
        except NotFound:
            self._note_answer()
            raise
        self._note_answer()

    def _note_failure(self, cause: str) -> None:
        if outage := self.outage:
            self.outage = Outage(outage.since, cause)
        else:
            self.outage = Outage(time.monotonic(), cause)
            log.warning("bucket_unavailable", cause=cause)

    def _note_answer(self) -> None:
        if outage := self.outage:
            self.outage = None
            log.info("bucket_back", after_seconds=round(time.monotonic() - outage.since, 1))

    def key(self, *parts: object) -> str:
        return "/".join(filter(None, [self._prefix, *map(str, parts)]))

    def check(self) -> None:
        try:
            with self._calling():
                region = self._s3.head_bucket(Bucket=self._name).get("BucketRegion")
        except NotFound:
            raise SetupError(f"There is no bucket '{self._name}'. Create it, or correct FARM_S3_BUCKET.") from None
        # boto3 follows AWS's redirect to the right region, but links would be signed for the wrong one.
        if self._on_aws and region not in (None, self._session.region_name):
            raise SetupError(f"The bucket '{self._name}' is in {region}. Set FARM_S3_REGION={region}.")

    def upload(self, key: str, content: IO[bytes], content_type: str = "application/octet-stream") -> None:
        with self._calling():
            self._s3.upload_fileobj(content, self._name, key, ExtraArgs={"ContentType": content_type})

    def download(self, key: str, path: Path) -> None:
        with self._calling():
            self._s3.download_file(self._name, key, str(path))

    def read(self, key: str, most: int | None = None) -> tuple[int, Iterator[bytes]]:
        """The length and the bytes of an object, or of its start."""
        span: Any = {"Range": f"bytes=0-{most - 1}"} if most else {}
        with self._calling():
            found = self._s3.get_object(Bucket=self._name, Key=key, **span)

        def chunks() -> Iterator[bytes]:
            with self._calling(), closing(found["Body"]) as body:
                yield from body.iter_chunks(2**18)

        return found["ContentLength"], chunks()

    def delete(self, key: str) -> None:
        """Remove an object, and the parts that a dead uploader left under its key."""
        with self._calling():
            for upload in self._s3.list_multipart_uploads(Bucket=self._name, Prefix=key).get("Uploads", []):
                if upload["Key"] == key:
                    self._s3.abort_multipart_upload(Bucket=self._name, Key=key, UploadId=upload["UploadId"])
            self._s3.delete_object(Bucket=self._name, Key=key)

    def link(self, key: str, seconds: int, filename: str) -> str:
        """What `generate_presigned_url` gives, less the work of finding the bucket's address again for each link."""
        address, region, service = self._scope
        disposition = quote(f"inline; filename*=UTF-8''{quote(filename, safe='')}", safe="")
        request = AWSRequest("GET", f"{address}{quote(key)}?response-content-disposition={disposition}")
        credentials: Any = self._session.get_credentials()
        S3SigV4QueryAuth(credentials.get_frozen_credentials(), service, region, seconds).add_auth(request)
        return str(request.url)

    def lasting(self, seconds: int) -> int:
        """How long a link made now is sure to work. One that a role's temporary credentials signed ends with them."""
        credentials = self._session.get_credentials()
        while isinstance(credentials, RefreshableCredentials) and seconds and credentials.refresh_needed(seconds):
            seconds = seconds * 3 // 4
        return seconds

    @cached_property
    def _scope(self) -> tuple[str, str, str]:
        """The host is part of a signature, so links are signed for the address that users reach."""
        client = _client(self._session, self._public) if self._public else self._s3
        with _translated():
            sample = client.generate_presigned_url("get_object", {"Bucket": self._name, "Key": "x"})
        address, _, query = sample.partition("x?")
        region, service = parse_qs(query)["X-Amz-Credential"][0].split("/")[-3:-1]
        return address, region, service
