"""Signed links. Signing contacts nobody."""

from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl

import boto3
import pytest
from botocore.config import Config
from botocore.stub import Stubber

from farm.server.settings import Settings
from farm.server.storage.bucket import Bucket
from farm.spec.errors import SetupError

UNUSED = {"database_url": "unused", "redis_url": "unused"}


def split(link):
    address, _, query = link.partition("?")
    return address, dict(parse_qsl(query))


@pytest.mark.parametrize(
    ("name", "region", "endpoint"),
    [("box", "us-east-1", None), ("a.box", "eu-west-3", None), ("box", "garage", "http://127.0.0.1:80/s3")],
)
def test_a_link_is_the_one_that_boto3_would_make(monkeypatch, name, region, endpoint):
    store = {"s3_bucket": name, "s3_region": region, "s3_public_endpoint": endpoint}
    bucket = Bucket(Settings(**UNUSED, **store, s3_access_key="a/b", s3_secret_key="secret"))
    config = Config(signature_version="s3v4", s3={"addressing_style": "path" if endpoint else "virtual"})
    s3 = boto3.Session("a/b", "secret", region_name=region).client("s3", endpoint_url=endpoint, config=config)
    key = "my färm/../a+b?c~%20"
    disposition = "inline; filename*=UTF-8''%C3%A9%20%26%2B.mp4"
    target = {"Bucket": name, "Key": key, "ResponseContentDisposition": disposition}
    address, query = split(bucket.link(key, 60, "é &+.mp4"))
    signed_at = datetime.fromisoformat(query["X-Amz-Date"])
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: signed_at)
    assert (address, query) == split(s3.generate_presigned_url("get_object", target, 60))
    assert bucket.lasting(86400) == 86400


@pytest.mark.parametrize(
    ("name", "region", "address"),
    [
        ("box", "eu-north-1", "https://box.s3.eu-north-1.amazonaws.com/key"),
        ("a.box", "me-central-1", "https://s3.me-central-1.amazonaws.com/a.box/key"),  # no certificate covers its dot
    ],
)
def test_a_link_names_the_host_of_the_buckets_own_region(name, region, address):
    bucket = Bucket(Settings(**UNUSED, s3_bucket=name, s3_region=region, s3_access_key="a", s3_secret_key="b"))
    linked, query = split(bucket.link("key", 60, "a"))
    assert linked == address
    assert f"/{region}/s3/" in query["X-Amz-Credential"]


def test_a_link_is_not_said_to_outlast_temporary_credentials(monkeypatch):
    ending = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    role = {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "SESSION_TOKEN": "c", "CREDENTIAL_EXPIRATION": ending}
    for name, value in role.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    bucket = Bucket(Settings(**UNUSED, s3_bucket="box"))
    assert "X-Amz-Security-Token=c" in bucket.link("key", 86400, "a")
    assert 2600 < bucket.lasting(86400) < 3600


def test_a_region_for_which_links_would_not_work_is_refused():
    bucket = Bucket(Settings(**UNUSED, s3_bucket="box", s3_access_key="a", s3_secret_key="b"))
    with Stubber(bucket._s3) as aws:
        for region in ("us-east-1", "eu-west-3"):
            aws.add_response("head_bucket", {"BucketRegion": region})
        bucket.check()
        with pytest.raises(SetupError, match="FARM_S3_REGION=eu-west-3"):
            bucket.check()
