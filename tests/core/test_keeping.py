"""What the keeper deletes, and above all what it leaves."""

import io

import pytest

from bench.rig import Site, until
from farm.jobs import batches, checkpoints, removal, transitions
from farm.spec.errors import NotFound
from farm.storage import ledger
from tests.support.clerk import Clerk


def exists(clerk, key):
    try:
        return bool(clerk.bucket.read(key)[0])
    except NotFound:
        return False


def sweep(clerk):
    clerk.do(removal.delete_expired)
    ledger.sweep(clerk.db, clerk.bucket, most=10_000)


def test_outputs_stay_unless_an_operator_set_an_age(desk):
    clerk = Clerk(desk)
    for_ever, kept = clerk.submit(), clerk.finish()
    for_a_day, later = clerk.submit(retention=86400), clerk.finish()
    brief, gone = clerk.submit(retention=1e-6), clerk.finish()
    sweep(clerk)
    assert [exists(clerk, key) for key in (kept, later, gone)] == [True, True, False]
    assert desk.client.get(for_ever).expires_at is None
    job = desk.client.get(for_a_day)
    assert (job.expires_at - job.finished_at).days == 1
    with pytest.raises(NotFound):
        desk.client.get(brief)


def test_what_a_dead_attempt_left_goes_and_its_checkpoints_stay(desk):
    (clerk := Clerk(desk)).submit()
    lease = clerk.claim(lease_seconds=0)
    chunk, half_published = clerk.upload(lease, "journal"), clerk.upload(lease, "output")
    clerk.do(checkpoints.commit_chunk, lease, chunk, 1)
    sweep(clerk)
    assert exists(clerk, half_published.key), "its attempt is still open"
    clerk.do(transitions.expire_leases, 0)
    sweep(clerk)
    assert (exists(clerk, chunk.key), exists(clerk, half_published.key)) == (True, False)
    output = clerk.finish()
    sweep(clerk)
    assert (exists(clerk, chunk.key), exists(clerk, output)) == (False, True)


def test_a_long_attempts_spent_journal_goes_while_it_runs_and_its_uploads_hold_up_no_sweep(desk):
    sweep(clerk := Clerk(desk))
    clerk.submit()
    under_way = clerk.upload(lease := clerk.claim(), "piece")
    clerk.do(checkpoints.commit_chunk, lease, chunk := clerk.upload(lease, "journal"), 1)
    clerk.do(checkpoints.commit_segment, lease, [carry := clerk.upload(lease, "carry")])
    clerk.do(checkpoints.commit_segment, lease, [stream := clerk.upload(lease, "stream", 1)])
    while ledger.sweep(clerk.db, clerk.bucket, most=1):
        pass
    assert [exists(clerk, found.key) for found in (under_way, chunk, carry, stream)] == [True, False, False, True]


def test_an_input_outlives_its_source_for_as_long_as_a_job_needs_it(desk):
    clerk = Clerk(desk)
    source, output = clerk.submit(), clerk.finish()
    sequel = clerk.submit(inputs={"video": source})
    for job, remains in [(source, True), (sequel, False)]:
        desk.client.request("DELETE", f"/v1/jobs/{job}")
        sweep(clerk)
        assert exists(clerk, output) == remains


@pytest.mark.parametrize("announced", [True, False])
def test_a_batchs_webhook_is_announced_once_and_forgotten_with_its_last_job(desk, announced):
    clerk, body = Clerk(desk), {"jobs": [{"prompt": "red"}] * 2, "webhook": {"url": "http://127.0.0.1:9/secret"}}
    batch = desk.client.request("POST", "/v1/batches", json=body)
    for job in batch["jobs"]:
        assert desk.sql("SELECT FROM batch_webhooks WHERE batch_id = %(id)s", id=batch["id"])
        if announced:
            desk.client.request("POST", f"/v1/batches/{batch['id']}/cancel"), clerk.do(batches.announce_finished)
        desk.client.request("DELETE", f"/v1/jobs/{job['id']}")
    clerk.do(batches.announce_finished)
    assert desk.sql("SELECT FROM batch_webhooks WHERE batch_id = %(id)s", id=batch["id"]) == []
    assert len(desk.sql("SELECT FROM deliveries WHERE subject = %(id)s", id=batch["id"])) == 1


def test_a_farm_with_a_fresh_database_touches_nothing_in_the_bucket(desk, servers):
    (old := Clerk(desk)).submit()
    earlier_output, users_own = old.finish(), old.bucket.key("jobs", "holiday.mp4")
    old.bucket.upload(users_own, io.BytesIO(b"mine"))
    with Site(servers, s3_prefix=desk.settings.s3_prefix) as fresh:
        fresh.start("keeper")
        (new := Clerk(fresh)).submit(retention=1e-6)
        expired = new.finish()
        until(lambda: not exists(new, expired))
    assert (exists(old, earlier_output), exists(old, users_own)) == (True, True)
