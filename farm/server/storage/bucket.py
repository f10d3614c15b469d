"""S3, reduced to the calls that the farm makes."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import parse_qs

import boto3
import structlog
from boto3.exceptions import RetriesExceededError
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from urllib3.exceptions import HTTPError

from farm.server.settings import Settings
from farm.server.storage import deadlines
from farm.server.storage.links import LinkSigner
from farm.spec.errors import NotFound, SetupError, Unavailable

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

PASSING_REFUSALS = (
    "RequestTimeout",
    "NoSuchUpload",
    "OperationAborted",
    "IncompleteBody",
    "ExpiredToken",
)
"""A second try may get past these."""
BINARY = "application/octet-stream"
CHUNK_BYTES = 2**18
# The other transfer client, and more tries, would each escape the deadlines.
TRANSFERS = TransferConfig(num_download_attempts=1, preferred_transfer_client="classic")

Check = Callable[[], None]
"""Is called as a transfer goes on, and may raise to break it off."""

log = structlog.get_logger()


def carry_on() -> None:
    """The check of a transfer that is always wanted."""


@dataclass(frozen=True)
class Outage:
    since: float
    """By `time.monotonic`."""
    cause: str


def _client(session: boto3.Session, endpoint: str | None) -> "S3Client":
    config = Config(
        signature_version="s3v4",
        # With "auto", boto3 signs links for AWS's global host, which the newer regions refuse.
        s3={"addressing_style": "path" if endpoint else "virtual"},
        # Stores other than AWS reject the checksum trailers that boto3 sends by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        proxies={} if (endpoint or "").startswith("http://127.0.0.1:") else None,
        connect_timeout=3,
        read_timeout=deadlines.PATIENCE_SECONDS,
        retries={"mode": "standard", "total_max_attempts": 2},
        max_pool_connections=64,
    )
    client = session.client("s3", endpoint_url=endpoint, config=config)
    deadlines.enforce(client)
    return client


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except NoCredentialsError:
        raise SetupError("There are no S3 credentials. Set FARM_S3_ACCESS_KEY and FARM_S3_SECRET_KEY.") from None
    except ClientError as error:
        code = error.response["Error"].get("Code")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if code in ("NoSuchKey", "404"):
            raise NotFound("An object is missing from the bucket.") from None
        if status < 500 and status != 429 and code not in PASSING_REFUSALS:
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
        self._public_endpoint = settings.s3_public_endpoint
        self._on_aws = not settings.s3_endpoint
        self.outage: Outage | None = None
        """Set while the latest call found the store away, or was refused."""

    def key(self, *parts: object) -> str:
        return "/".join(filter(None, [self._prefix, *map(str, parts)]))

    def check(self) -> None:
        """Raise unless the bucket exists, takes the credentials, and is in the region that links are signed for."""
        with self._calling():
            region = self._find_region()
        # boto3 follows AWS's redirect to the right region, but links would be signed for the wrong one.
        if self._on_aws and region not in (None, self._session.region_name):
            raise SetupError(f"The bucket '{self._name}' is in {region}. Set FARM_S3_REGION={region}.")

    def upload(self, key: str, content: IO[bytes], content_type: str = BINARY, check: Check = carry_on) -> None:
        extra = {"ContentType": content_type}
        with self._calling():
            try:
                self._s3.upload_fileobj(content, self._name, key, extra, lambda _: check(), TRANSFERS)
            except BotoCoreError:
                check()  # botocore takes an error of the check for a broken connection
                raise

    def download(self, key: str, path: Path, check: Check = carry_on) -> None:
        with self._calling():
            self._s3.download_file(self._name, key, str(path), Callback=lambda _: check(), Config=TRANSFERS)

    def read(self, key: str, most: int | None = None) -> tuple[int, Iterator[bytes]]:
        """The length and the bytes of an object, or of its start."""
        span: Any = {"Range": f"bytes=0-{most - 1}"} if most else {}
        with self._calling():
            found = self._s3.get_object(Bucket=self._name, Key=key, **span)

        def chunks() -> Iterator[bytes]:
            with self._calling(), closing(found["Body"]) as body:
                yield from body.iter_chunks(CHUNK_BYTES)

        return found["ContentLength"], chunks()

    def size(self, key: str) -> int | None:
        """An object's length, or None if it is missing."""
        try:
            with self._calling():
                return self._s3.head_object(Bucket=self._name, Key=key)["ContentLength"]
        except NotFound:
            return None

    def delete(self, key: str) -> None:
        """Remove an object, and the parts that a dead uploader left under its key."""
        with self._calling():
            unfinished = self._s3.list_multipart_uploads(Bucket=self._name, Prefix=key)
            for upload in unfinished.get("Uploads", []):
                if upload["Key"] == key:
                    self._s3.abort_multipart_upload(Bucket=self._name, Key=key, UploadId=upload["UploadId"])
            self._s3.delete_object(Bucket=self._name, Key=key)

    def link(self, key: str, seconds: int, filename: str) -> str:
        """A signed address from which anyone can download an object for some seconds."""
        credentials: Any = self._session.get_credentials()
        return self._signer.sign(credentials.get_frozen_credentials(), key, seconds, filename)

    def lasting(self, seconds: int) -> int:
        """How long a link made now is sure to work. One that a role's temporary credentials signed ends with them."""
        credentials = self._session.get_credentials()
        if not isinstance(credentials, RefreshableCredentials):
            return seconds
        while seconds and credentials.refresh_needed(seconds):
            seconds = seconds * 3 // 4
        return seconds

    @cached_property
    def _signer(self) -> LinkSigner:
        """The host is part of a signature, so links are signed for the address that users reach."""
        client = _client(self._session, self._public_endpoint) if self._public_endpoint else self._s3
        with _translating_errors():
            sample = client.generate_presigned_url("get_object", {"Bucket": self._name, "Key": "x"})
        address, _, query = sample.partition("x?")
        region, service = parse_qs(query)["X-Amz-Credential"][0].split("/")[-3:-1]
        return LinkSigner(address, region, service)

    def _find_region(self) -> str | None:
        try:
            with _translating_errors():
                return self._s3.head_bucket(Bucket=self._name).get("BucketRegion")
        except NotFound:
            raise SetupError(f"There is no bucket '{self._name}'. Create it, or correct FARM_S3_BUCKET.") from None

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Turn boto3's errors into the farm's, and keep `outage` true."""
        try:
            with self._doubting_absence(), _translating_errors():
                yield
        except (Unavailable, SetupError) as error:
            self._note_failure(error.message)
            raise
        except NotFound:
            self._note_answer()
            raise
        self._note_answer()

    @contextmanager
    def _doubting_absence(self) -> Iterator[None]:
        """Raise `SetupError` if it is the bucket that is missing, since HEAD answers both with a bare 404."""
        try:
            yield
        except NotFound:
            self._find_region()
            raise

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
