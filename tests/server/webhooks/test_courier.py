"""The courier, against loopback receivers."""

import threading

import pytest
from standardwebhooks.webhooks import WebhookVerificationError

from farm.server.jobs import batches, renewals
from farm.spec.job import Progress
from tests.support.harness import Receiver


def finished_job(fake_worker, url):
    job_id = fake_worker.submit(webhook={"url": url})
    fake_worker.finish()
    return job_id


def deliveries_of(site, job_id):
    return site.client.request("GET", f"/v1/jobs/{job_id}/deliveries")["data"]


def test_a_refused_delivery_is_retried_under_one_id_logged_and_can_be_repeated(api_only, courier, fake_worker):
    statuses = [500, 204, 204]
    with Receiver(lambda request: request.reply(statuses.pop(0))) as receiver:
        job = finished_job(fake_worker, receiver.url)
        courier.send_until(lambda: deliveries_of(api_only, job)[0]["status"] == "delivered")
        [delivery] = deliveries_of(api_only, job)
        assert [tried["status_code"] for tried in delivery["tries"]] == [500, 204]
        api_only.client.request("POST", f"/v1/deliveries/{delivery['id']}/redeliver")
        courier.send_until(lambda: not statuses)
    assert [headers["webhook-id"] for headers, _, _ in receiver.posts] == [delivery["id"]] * 3


@pytest.mark.parametrize(
    ("status", "headers", "outcome", "least_wait"),
    [(429, {"Retry_After": 900}, "pending", 890), (410, {}, "failed", None), (307, {"Location": "/b"}, "pending", -5)],
)
def test_the_receivers_answer_is_honoured(api_only, courier, fake_worker, status, headers, outcome, least_wait):
    with Receiver(lambda request: request.reply(status, **headers)) as receiver:
        job = finished_job(fake_worker, receiver.url)
        courier.send_until(lambda: deliveries_of(api_only, job)[0]["tries"])
    [row] = api_only.sql("SELECT status, extract(epoch FROM due_at - now()) AS wait FROM deliveries")
    assert row["status"] == outcome
    assert len(receiver.posts) == 1
    if least_wait is None:
        assert row["wait"] is None
    else:
        assert row["wait"] > least_wait


def test_both_secrets_verify_during_a_rotation_and_only_the_new_one_after(api_only, courier, fake_worker, receiver):
    old = api_only.client.request("GET", "/v1/webhooks/secret")["secret"]
    new = api_only.client.request("POST", "/v1/webhooks/secret/rotate")["secret"]
    finished_job(fake_worker, receiver.url)
    courier.send_until(lambda: receiver.posts)
    assert receiver.events(old) == receiver.events(new)
    newest = api_only.client.request("POST", "/v1/webhooks/secret/rotate", json={"grace_seconds": 0})["secret"]
    receiver.posts.clear()
    finished_job(fake_worker, receiver.url)
    courier.send_until(lambda: receiver.posts)
    assert receiver.events(newest)[0]["type"] == "job.succeeded"
    with pytest.raises(WebhookVerificationError):
        receiver.events(new)


def test_progress_is_throttled_and_never_follows_the_final_event(api_only, courier, fake_worker):
    release = threading.Event()
    with Receiver(lambda request: not release.wait(20)) as receiver:
        fake_worker.submit(webhook={"url": receiver.url, "events": ["job.progress", "job.succeeded"]})
        lease = fake_worker.claim()
        for step in range(1, 20):
            fake_worker.do(renewals.renew, [renewals.Renewal(lease, Progress(step=step))], 60)
            courier.dispatch()
        api_only.sql("UPDATE jobs SET announced_at = NULL RETURNING id")
        fake_worker.do(renewals.renew, [renewals.Renewal(lease, Progress(step=20))], 60)
        fake_worker.finish(lease)
        assert not courier.dispatch(), "the final event must wait for the one in flight"
        release.set()
        courier.send_until(lambda: len(receiver.posts) == 2)
    assert [(e["type"], e["data"]["status"]) for e in receiver.events()] == [
        ("job.progress", "running"),
        ("job.succeeded", "succeeded"),
    ]
    assert not courier.dispatch()


@pytest.mark.slow
def test_a_receiver_that_hangs_delays_no_other(api_only, courier, fake_worker, receiver):
    release = threading.Event()
    with Receiver(lambda request: not release.wait(60)) as stuck:
        for number in range(40):
            finished_job(fake_worker, f"{stuck.url}/hook/{number}")
        finished_job(fake_worker, receiver.url)
        courier.send_until(lambda: receiver.posts)
        assert api_only.sql("SELECT id FROM deliveries WHERE failures > 0") == []
        release.set()
        courier.send_until(lambda: len(stuck.posts) == 40)


def test_the_final_event_outlives_a_deleted_job(api_only, courier, fake_worker, receiver):
    job = fake_worker.submit(webhook={"url": receiver.url})
    api_only.client.request("DELETE", f"/v1/jobs/{job}")
    courier.send_until(lambda: receiver.posts)
    assert [(event["type"], event["data"]["id"]) for event in receiver.events()] == [("job.canceled", job)]


def test_a_batchs_events_carry_the_id_of_the_request_that_made_it(api_only, courier, fake_worker, receiver):
    webhook = {"url": receiver.url, "events": ["job.succeeded", "batch.finished"]}
    api_only.client.submit_batch([{"prompt": "red"}], webhook=webhook, request_id="order-7")
    fake_worker.finish()
    fake_worker.do(batches.announce_finished)
    courier.send_until(lambda: len(receiver.posts) == 2)
    assert [headers["X-Request-Id"] for headers, _, _ in receiver.posts] == ["order-7"] * 2
