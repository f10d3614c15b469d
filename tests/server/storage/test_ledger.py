"""What the keeper deletes, and above all what it leaves."""

import io

import pytest

from farm.server.jobs import batches, checkpoints, removal, transitions
from farm.server.storage import ledger
from farm.spec.errors import NotFound
from tests.support.fake_worker import FakeWorker
from tests.support.harness import Site, until


def exists(fake_worker, key):
    try:
        return bool(fake_worker.bucket.read(key)[0])
    except NotFound:
        return False


def sweep(fake_worker):
    fake_worker.do(removal.delete_expired)
    ledger.sweep(fake_worker.db, fake_worker.bucket, most=10_000)


def test_outputs_stay_unless_an_operator_set_an_age(api_only):
    fake_worker = FakeWorker(api_only)
    for_ever, kept = fake_worker.submit(), fake_worker.finish()
    for_a_day, later = fake_worker.submit(retention=86400), fake_worker.finish()
    brief, gone = fake_worker.submit(retention=1e-6), fake_worker.finish()
    sweep(fake_worker)
    assert [exists(fake_worker, key) for key in (kept, later, gone)] == [True, True, False]
    assert api_only.client.get(for_ever).expires_at is None
    job = api_only.client.get(for_a_day)
    assert (job.expires_at - job.finished_at).days == 1
    with pytest.raises(NotFound):
        api_only.client.get(brief)


def test_what_a_dead_attempt_left_goes_and_its_checkpoints_stay(api_only):
    (fake_worker := FakeWorker(api_only)).submit()
    lease = fake_worker.claim(lease_seconds=0)
    chunk, half_published = fake_worker.upload(lease, "journal"), fake_worker.upload(lease, "output")
    fake_worker.do(checkpoints.commit_chunk, lease, chunk, 1)
    sweep(fake_worker)
    assert exists(fake_worker, half_published.key), "its attempt is still open"
    fake_worker.do(transitions.expire_leases, 0)
    sweep(fake_worker)
    assert (exists(fake_worker, chunk.key), exists(fake_worker, half_published.key)) == (True, False)
    output = fake_worker.finish()
    sweep(fake_worker)
    assert (exists(fake_worker, chunk.key), exists(fake_worker, output)) == (False, True)


def test_a_long_attempts_spent_journal_goes_while_it_runs_and_its_uploads_hold_up_no_sweep(api_only):
    sweep(fake_worker := FakeWorker(api_only))
    fake_worker.submit()
    under_way = fake_worker.upload(lease := fake_worker.claim(), "piece")
    fake_worker.do(checkpoints.commit_chunk, lease, chunk := fake_worker.upload(lease, "journal"), 1)
    fake_worker.do(checkpoints.commit_segment, lease, [carry := fake_worker.upload(lease, "carry")])
    fake_worker.do(checkpoints.commit_segment, lease, [stream := fake_worker.upload(lease, "stream", 1)])
    while ledger.sweep(fake_worker.db, fake_worker.bucket, most=1):
        pass
    assert [exists(fake_worker, found.key) for found in (under_way, chunk, carry, stream)] == [True, False, True, True]


def test_an_input_outlives_its_source_for_as_long_as_a_job_needs_it(api_only):
    fake_worker = FakeWorker(api_only)
    source, output = fake_worker.submit(), fake_worker.finish()
    sequel = fake_worker.submit(inputs={"video": source})
    for job, remains in [(source, True), (sequel, False)]:
        api_only.client.request("DELETE", f"/v1/jobs/{job}")
        sweep(fake_worker)
        assert exists(fake_worker, output) == remains


@pytest.mark.parametrize("announced", [True, False])
def test_a_batchs_webhook_is_announced_once_and_forgotten_with_its_last_job(api_only, announced):
    fake_worker, body = (
        FakeWorker(api_only),
        {"jobs": [{"prompt": "red"}] * 2, "webhook": {"url": "http://127.0.0.1:9/secret"}},
    )
    batch = api_only.client.request("POST", "/v1/batches", json=body)
    for job in batch["jobs"]:
        assert api_only.sql("SELECT FROM batch_webhooks WHERE batch_id = %(id)s", id=batch["id"])
        if announced:
            (
                api_only.client.request("POST", f"/v1/batches/{batch['id']}/cancel"),
                fake_worker.do(batches.announce_finished),
            )
        api_only.client.request("DELETE", f"/v1/jobs/{job['id']}")
    fake_worker.do(batches.announce_finished)
    assert api_only.sql("SELECT FROM batch_webhooks WHERE batch_id = %(id)s", id=batch["id"]) == []
    assert len(api_only.sql("SELECT FROM deliveries WHERE subject = %(id)s", id=batch["id"])) == 1


def test_a_farm_with_a_fresh_database_touches_nothing_in_the_bucket(api_only, servers):
    (old := FakeWorker(api_only)).submit()
    earlier_output, users_own = old.finish(), old.bucket.key("jobs", "holiday.mp4")
    old.bucket.upload(users_own, io.BytesIO(b"mine"))
    with Site(servers, s3_prefix=api_only.settings.s3_prefix) as fresh:
        fresh.start("keeper")
        (new := FakeWorker(fresh)).submit(retention=1e-6)
        expired = new.finish()
        until(lambda: not exists(new, expired))
    assert (exists(old, earlier_output), exists(old, users_own)) == (True, True)
