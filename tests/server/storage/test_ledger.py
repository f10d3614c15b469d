"""What the keeper deletes, and above all what it leaves."""

import io

import pytest

from farm.server.jobs import batches, checkpoints, removal, transitions
from farm.server.storage import ledger
from farm.spec.errors import NotFound
from tests.support.fake_worker import FakeWorker
from tests.support.harness import Site, until


@pytest.fixture
def fake_worker(api_only):
    return FakeWorker(api_only)


def exists(fake_worker, key):
    return fake_worker.bucket.size(key) is not None


def sweep(fake_worker):
    fake_worker.do(removal.delete_expired)
    ledger.sweep(fake_worker.db, fake_worker.bucket, most=10_000)


def finished(fake_worker, **fields):
    """A job that has succeeded, and the key of its output."""
    job_id = fake_worker.submit(**fields)
    return job_id, fake_worker.finish()


def test_outputs_stay_unless_an_operator_set_an_age(api_only, fake_worker):
    for_ever, kept = finished(fake_worker)
    for_a_day, later = finished(fake_worker, retention=86400)
    brief, gone = finished(fake_worker, retention=1e-6)
    sweep(fake_worker)
    assert [exists(fake_worker, key) for key in (kept, later, gone)] == [True, True, False]
    assert api_only.client.get(for_ever).expires_at is None
    job = api_only.client.get(for_a_day)
    assert (job.expires_at - job.finished_at).days == 1
    with pytest.raises(NotFound):
        api_only.client.get(brief)


def test_what_a_dead_attempt_left_goes_and_its_checkpoints_stay(fake_worker):
    fake_worker.submit()
    lease = fake_worker.claim(lease_seconds=0)
    chunk = fake_worker.upload(lease, "journal")
    half_published = fake_worker.upload(lease, "output")
    fake_worker.do(checkpoints.commit_chunk, lease, chunk, 1)
    sweep(fake_worker)
    assert exists(fake_worker, half_published.key), "its attempt is still open"

    fake_worker.do(transitions.expire_leases, 0)
    sweep(fake_worker)
    assert exists(fake_worker, chunk.key)
    assert not exists(fake_worker, half_published.key)

    output = fake_worker.finish()
    sweep(fake_worker)
    assert not exists(fake_worker, chunk.key)
    assert exists(fake_worker, output)


def test_a_spent_journal_goes_while_its_attempt_runs_and_carries_go_when_the_job_succeeds(fake_worker):
    sweep(fake_worker)
    fake_worker.submit()
    lease = fake_worker.claim()
    under_way = fake_worker.upload(lease, "piece")
    chunk = fake_worker.upload(lease, "journal")
    carry = fake_worker.upload(lease, "carry")
    stream = fake_worker.upload(lease, "stream", 1)
    fake_worker.do(checkpoints.commit_chunk, lease, chunk, 1)
    fake_worker.do(checkpoints.commit_segment, lease, [carry])
    fake_worker.do(checkpoints.commit_segment, lease, [stream])

    def remaining():
        while ledger.sweep(fake_worker.db, fake_worker.bucket, most=1):  # an upload under way must not block the rest
            pass
        return [found.role for found in (under_way, chunk, carry, stream) if exists(fake_worker, found.key)]

    assert remaining() == ["piece", "carry", "stream"]
    fake_worker.finish(lease)
    assert remaining() == ["stream"]


def test_an_input_outlives_its_source_for_as_long_as_a_job_needs_it(api_only, fake_worker):
    source, output = finished(fake_worker)
    sequel = fake_worker.submit(inputs={"video": source})
    for job, remains in [(source, True), (sequel, False)]:
        api_only.client.request("DELETE", f"/v1/jobs/{job}")
        sweep(fake_worker)
        assert exists(fake_worker, output) == remains


@pytest.mark.parametrize("announced", [True, False])
def test_a_batchs_webhook_is_announced_once_and_forgotten_with_its_last_job(api_only, fake_worker, announced):
    body = {"jobs": [{"prompt": "red"}] * 2, "webhook": {"url": "http://127.0.0.1:9/secret"}}
    batch = api_only.client.request("POST", "/v1/batches", json=body)
    for job in batch["jobs"]:
        assert api_only.sql("SELECT FROM batch_webhooks WHERE batch_id = %(id)s", id=batch["id"])
        if announced:
            api_only.client.request("POST", f"/v1/batches/{batch['id']}/cancel")
            fake_worker.do(batches.announce_finished)
        api_only.client.request("DELETE", f"/v1/jobs/{job['id']}")
    fake_worker.do(batches.announce_finished)
    assert api_only.sql("SELECT FROM batch_webhooks WHERE batch_id = %(id)s", id=batch["id"]) == []
    assert len(api_only.sql("SELECT FROM deliveries WHERE subject = %(id)s", id=batch["id"])) == 1


@pytest.mark.slow
def test_a_farm_with_a_fresh_database_touches_nothing_in_the_bucket(api_only, fake_worker, servers):
    _, earlier_output = finished(fake_worker)
    users_own = fake_worker.bucket.key("jobs", "holiday.mp4")
    fake_worker.bucket.upload(users_own, io.BytesIO(b"mine"))
    with Site(servers, s3_prefix=api_only.settings.s3_prefix) as fresh:
        fresh.start("keeper")
        _, expired = finished(FakeWorker(fresh), retention=1e-6)
        until(lambda: not exists(fake_worker, expired))
    assert exists(fake_worker, earlier_output)
    assert exists(fake_worker, users_own)
