"""What the outbox stores, and for how long."""

import secrets

from farm.server.jobs import batches, checkpoints, outbox, records, transitions
from farm.spec.job import Failure
from tests.support.harness import Receiver

SCENES = 20
STOPPED = Failure(code="released", message="The worker stopped.")


def stored_bytes(site):
    """In every table of deliveries, before compression."""
    tables = site.sql("SELECT tablename FROM pg_tables WHERE tablename LIKE 'deliver%%'")
    sizes = (f"SELECT coalesce(sum(length(t::text)), 0) AS bytes FROM {row['tablename']} t" for row in tables)
    return sum(site.sql(statement)[0]["bytes"] for statement in sizes)


def test_a_request_is_stored_once_and_sent_with_every_event(api_only, courier, fake_worker, receiver):
    scenes = [{"prompt": secrets.token_hex(2500), "seconds": 2} for _ in range(SCENES)]
    webhook = {"url": receiver.url, "events": ["job.segment"]}
    job = api_only.client.request("POST", "/v1/jobs", json={"scenes": scenes, "webhook": webhook})
    lease = fake_worker.claim()
    for part in range(SCENES):
        fake_worker.do(checkpoints.commit_segment, lease, [fake_worker.upload(lease, "stream", part)])
    assert stored_bytes(api_only) < 2 * len(str(scenes))

    api_only.client.request("DELETE", f"/v1/jobs/{job['id']}")
    fake_worker.do(outbox.tidy)
    courier.send_until(lambda: not api_only.sql("SELECT FROM deliveries WHERE status = 'pending'"))
    sent = [event["data"] for event in receiver.events()]
    assert [data["segments"] for data in sent] == list(range(1, SCENES + 1))
    assert all(data["request"] == job["request"] for data in sent)

    fake_worker.do(outbox.tidy)
    assert stored_bytes(api_only) == 0


def test_an_event_shows_the_request_and_the_attempts_as_they_then_were(api_only, courier, fake_worker, receiver):
    job_id = fake_worker.submit(webhook={"url": receiver.url, "events": ["job.started", "job.canceled"]})
    lease = fake_worker.claim()
    started = api_only.http.get(f"/v1/jobs/{job_id}").json()
    fake_worker.do(transitions.set_back, lease, "released", STOPPED)
    api_only.client.request("PATCH", f"/v1/jobs/{job_id}", json={"priority": 3})
    canceled = api_only.client.request("POST", f"/v1/jobs/{job_id}/cancel")
    courier.send_until(lambda: len(receiver.posts) == 2)
    assert [event["data"] for event in receiver.events()] == [started, canceled]


def test_a_delivery_that_holds_its_whole_job_is_still_sent(api_only, courier, fake_worker, receiver):
    job_id = fake_worker.submit(webhook={"url": receiver.url})
    job = api_only.client.request("POST", f"/v1/jobs/{job_id}/cancel")
    whole = f"SELECT to_json(r) FROM ({records.SELECT_RECORDS}) r"
    api_only.sql(f"UPDATE deliveries SET record = ({whole}) RETURNING id")
    courier.send_until(lambda: receiver.posts)
    assert receiver.events()[0]["data"]["request"] == job["request"]


def test_a_batchs_failed_delivery_can_be_sent_again_while_it_has_jobs(api_only, courier, fake_worker):
    statuses = [410, 204]
    with Receiver(lambda request: request.reply(statuses.pop(0))) as receiver:
        batch = api_only.client.submit_batch([{"prompt": "red"}], webhook={"url": receiver.url})
        fake_worker.finish()
        fake_worker.do(batches.announce_finished)
        courier.send_until(lambda: api_only.sql("SELECT FROM deliveries WHERE status = 'failed'"))
        fake_worker.do(outbox.tidy)

        [delivery] = api_only.client.request("GET", f"/v1/batches/{batch.id}/deliveries")["data"]
        api_only.client.request("POST", f"/v1/deliveries/{delivery['id']}/redeliver")
        courier.send_until(lambda: api_only.sql("SELECT FROM deliveries WHERE status = 'delivered'"))

    api_only.client.request("DELETE", f"/v1/jobs/{batch.jobs[0].id}")
    fake_worker.do(outbox.tidy)
    assert api_only.sql("SELECT FROM deliveries") == []
