"""The outbox and the courier, against loopback receivers."""

import threading
import time
from email.utils import formatdate

import pytest
from standardwebhooks.webhooks import WebhookVerificationError

from farm.server.jobs import checkpoints
from farm.server.webhooks.courier import Courier
from farm.server.webhooks.schedule import next_wait
from farm.spec.job import Progress
from tests.support.fake_worker import FakeWorker
from tests.support.harness import Receiver, until


class Post:
    def __init__(self, api_only):
        self.api_only, self.fake_worker = api_only, FakeWorker(api_only)
        self.courier = Courier(api_only.settings, api_only.db, self.fake_worker.bucket)

    def finished_job(self, url):
        job = self.fake_worker.submit(webhook={"url": url})
        self.fake_worker.finish()
        return job

    def log(self, job):
        return self.api_only.client.request("GET", f"/v1/jobs/{job}/deliveries")["data"]

    def until(self, condition):
        return until(lambda: [self.courier.dispatch(), condition()][1], 30, 0.005)


@pytest.fixture
def post(api_only):
    return Post(api_only)


def test_a_refused_delivery_is_retried_under_one_id_logged_and_can_be_repeated(post):
    statuses = [500, 204, 204]
    with Receiver(lambda request: request.reply(statuses.pop(0))) as receiver:
        job = post.finished_job(receiver.url)
        post.until(lambda: post.log(job)[0]["status"] == "delivered")
        [delivery] = post.log(job)
        assert [tried["status_code"] for tried in delivery["tries"]] == [500, 204]
        post.api_only.client.request("POST", f"/v1/deliveries/{delivery['id']}/redeliver")
        post.until(lambda: not statuses)
    assert [headers["webhook-id"] for headers, _, _ in receiver.posts] == [delivery["id"]] * 3


@pytest.mark.parametrize(
    ("status", "headers", "outcome", "least_wait"),
    [(429, {"Retry_After": 900}, "pending", 890), (410, {}, "failed", None), (307, {"Location": "/b"}, "pending", -5)],
)
def test_the_receivers_answer_is_honoured(post, status, headers, outcome, least_wait):
    with Receiver(lambda request: request.reply(status, **headers)) as receiver:
        job = post.finished_job(receiver.url)
        post.until(lambda: post.log(job)[0]["tries"])
    [row] = post.api_only.sql("SELECT status, extract(epoch FROM due_at - now()) AS wait FROM deliveries")
    assert (row["status"], len(receiver.posts)) == (outcome, 1)
    assert row["wait"] is None if least_wait is None else row["wait"] > least_wait


def test_retries_spread_over_about_three_days():
    waits = []
    while (wait := next_wait(len(waits) + 1, sum(waits), None)) is not None:
        waits.append(wait)
    assert (3 <= sum(waits) / 86400 < 3.25, waits[0] < 2, len(set(waits))) == (True, True, len(waits))
    assert next_wait(1, 0, formatdate(time.time() + 600, usegmt=True)) == pytest.approx(600, abs=5)
    assert [next_wait(1, 0, junk) < 2 for junk in ("soon", "-5", "")] == [True] * 3
    assert next_wait(1, 0, "9" * 400) == 86400


def test_both_secrets_verify_during_a_rotation_and_only_the_new_one_after(post, receiver):
    old = post.api_only.client.request("GET", "/v1/webhooks/secret")["secret"]
    new = post.api_only.client.request("POST", "/v1/webhooks/secret/rotate")["secret"]
    post.finished_job(receiver.url)
    post.until(lambda: receiver.posts)
    assert receiver.events(old) == receiver.events(new)
    newest = post.api_only.client.request("POST", "/v1/webhooks/secret/rotate", json={"grace_seconds": 0})["secret"]
    receiver.posts.clear()
    post.finished_job(receiver.url)
    post.until(lambda: receiver.posts)
    assert receiver.events(newest)[0]["type"] == "job.succeeded"
    with pytest.raises(WebhookVerificationError):
        receiver.events(new)


def test_progress_is_throttled_and_never_follows_the_final_event(post):
    release = threading.Event()
    with Receiver(lambda request: not release.wait(20)) as receiver:
        post.fake_worker.submit(webhook={"url": receiver.url, "events": ["job.progress", "job.succeeded"]})
        lease = post.fake_worker.claim()
        for step in range(1, 20):
            post.fake_worker.do(checkpoints.renew, [checkpoints.Renewal(lease, Progress(step=step))], 60)
            post.courier.dispatch()
        post.api_only.sql("UPDATE jobs SET announced_at = NULL RETURNING id")
        post.fake_worker.do(checkpoints.renew, [checkpoints.Renewal(lease, Progress(step=20))], 60)
        post.fake_worker.finish(lease)
        assert not post.courier.dispatch(), "the final event must wait for the one in flight"
        release.set()
        post.until(lambda: len(receiver.posts) == 2)
    assert [(e["type"], e["data"]["status"]) for e in receiver.events()] == [
        ("job.progress", "running"),
        ("job.succeeded", "succeeded"),
    ]
    assert not post.courier.dispatch()


def test_a_receiver_that_hangs_delays_no_other(post, receiver):
    release = threading.Event()
    with Receiver(lambda request: not release.wait(60)) as stuck:
        for number in range(40):
            post.finished_job(f"{stuck.url}/hook/{number}")
        post.finished_job(receiver.url)
        post.until(lambda: receiver.posts)
        assert post.api_only.sql("SELECT id FROM deliveries WHERE failures > 0") == []
        release.set()
        post.until(lambda: len(stuck.posts) == 40)


def test_the_final_event_outlives_a_deleted_job(post, receiver):
    job = post.fake_worker.submit(webhook={"url": receiver.url})
    post.api_only.client.request("DELETE", f"/v1/jobs/{job}")
    post.until(lambda: receiver.posts)
    assert [(event["type"], event["data"]["id"]) for event in receiver.events()] == [("job.canceled", job)]
