"""Every call to the bucket ends, whatever the store does, and what it reads back is checked."""

import io
import random
import time

import pytest
from structlog.testing import capture_logs

from farm.server.storage import deadlines, files, ledger, objects
from farm.server.storage.bucket import Bucket
from farm.spec.errors import LeaseLost, NotFound, SetupError, Unavailable
from tests.support.attempts import DAMAGES, damage
from tests.support.harness import Receiver
from tests.support.relay import Relay

CALLS = {
    "check": lambda bucket, path: bucket.check(),
    "size": lambda bucket, path: bucket.size("key"),
    "read": lambda bucket, path: list(bucket.read("key")[1]),
    "download": lambda bucket, path: bucket.download("key", path),
    "upload": lambda bucket, path: bucket.upload("key", io.BytesIO(b"")),
    "delete": lambda bucket, path: bucket.delete("key"),
}
MULTIPART_BYTES = 9 * 2**20


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(deadlines, "PATIENCE_SECONDS", 0.2)


@pytest.fixture
def bucket(api_only):
    return Bucket(api_only.settings)


@pytest.mark.parametrize("call", CALLS)
def test_a_silent_store_is_unavailable(api_only, impatient, tmp_path, call):
    with Relay(api_only.settings.s3_endpoint) as relay:
        relay.silence()
        with pytest.raises(Unavailable):
            CALLS[call](Bucket(api_only.settings_with(s3_endpoint=relay.url)), tmp_path / "file")


@pytest.mark.parametrize(
    "opening", [b"HTTP/1.1 200 OK\r\nHeader: ", b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n"]
)
def test_a_store_that_trickles_is_unavailable(api_only, impatient, opening):
    def trickle(request):
        request.wfile.write(opening)
        while True:
            request.wfile.write(b"x")
            time.sleep(0.02)

    with Receiver(trickle) as store, pytest.raises(Unavailable):
        list(Bucket(api_only.settings_with(s3_endpoint=store.url)).read("key")[1])


def test_a_long_reply_that_keeps_coming_is_given_time(api_only, monkeypatch):
    monkeypatch.setattr(deadlines, "PATIENCE_SECONDS", 0.5)

    def flow(request):
        request.reply(200, Content_Length=16 * 2**16)
        for _ in range(16):
            request.wfile.write(bytes(2**16))
            time.sleep(0.05)
        return True

    with Receiver(flow) as store:
        length, chunks = Bucket(api_only.settings_with(s3_endpoint=store.url)).read("key")
        assert sum(map(len, chunks)) == length == 16 * 2**16


def test_an_outage_is_logged_at_its_start_and_its_end(api_only, impatient, monkeypatch):
    with Relay(api_only.settings.s3_endpoint) as relay, capture_logs() as logs:
        bucket = Bucket(api_only.settings_with(s3_endpoint=relay.url))
        relay.silence()
        starts = set()
        for _ in range(2):
            with pytest.raises(Unavailable):
                bucket.size("key")
            starts.add(bucket.outage.since)
        relay.recover()
        monkeypatch.setattr(deadlines, "PATIENCE_SECONDS", 60)
        ledger.probe(api_only.db, bucket)
    assert len(starts) == 1
    assert bucket.outage is None
    assert [entry["event"] for entry in logs] == ["bucket_unavailable", "bucket_back"]


def test_a_missing_bucket_is_not_taken_for_a_missing_object(api_only, bucket):
    assert bucket.size(bucket.key("absent")) is None
    with pytest.raises(SetupError, match="FARM_S3_BUCKET"):
        Bucket(api_only.settings_with(s3_bucket="absent")).size("key")


def test_a_transfer_stops_when_its_check_raises(bucket, tmp_path):
    def stopped():
        raise LeaseLost("The attempt was stopped.")

    key = bucket.key("large")
    with pytest.raises(LeaseLost):
        bucket.upload(key, io.BytesIO(bytes(MULTIPART_BYTES)), check=stopped)
    assert bucket.outage is None
    assert bucket.size(key) is None

    bucket.upload(key, io.BytesIO(bytes(MULTIPART_BYTES)))
    with pytest.raises(LeaseLost):
        bucket.download(key, tmp_path / "large", check=stopped)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("size", [100, objects.BUFFERED_BYTES + 1])
@pytest.mark.parametrize("how", DAMAGES)
def test_a_damaged_object_is_never_passed_on_whole(api_only, bucket, size, how):
    content = random.Random(0).randbytes(size)
    key = files.write(api_only.db, bucket, io.BytesIO(content)).key
    assert b"".join(objects.read(api_only.db, bucket, key)[1]) == content

    damage(bucket, key, how)
    passed_on = io.BytesIO()
    with pytest.raises(NotFound):
        passed_on.writelines(objects.read(api_only.db, bucket, key)[1])
    assert passed_on.tell() < size


def test_repeating_an_upload_mends_its_file(api_only, bucket):
    def upload():
        return api_only.http.post("/v1/files", files={"file": b"picture"}, headers={"Idempotency-Key": "mend"}).json()

    (row,) = api_only.sql("SELECT key FROM files WHERE id = %(id)s", id=upload()["id"])
    damage(bucket, row["key"], "missing")
    upload()
    assert b"".join(objects.read(api_only.db, bucket, row["key"])[1]) == b"picture"
