"""Submitting, reading and managing jobs over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from farm.server.fleet import workers
from farm.server.jobs import job_row
from farm.spec.admin import Worker
from farm.spec.errors import Conflict, Forbidden, NotFound
from tests.support.fake_worker import FakeWorker
from tests.support.harness import until


def test_a_job_is_accepted_with_its_defaults_resolved(api_only):
    reply = api_only.http.post(
        "/v1/jobs", json={"prompt": "a <b>red</b> 'circle'; --", "metadata": {"z": 1.0, "a": [None]}}
    )
    job = reply.json()
    assert reply.status_code == 202
    assert reply.headers["Location"] == f"/v1/jobs/{job['id']}"
    assert job["status"] == "queued"
    resolved = {"model": "demo", "width": 128, "num_frames": 17, "fps": 8, "format": "mp4", "quality": "lossless"}
    assert job["request"].items() >= (resolved | {"prompt": "a <b>red</b> 'circle'; --"}).items()
    assert isinstance(job["request"]["seed"], int)
    assert list(job["metadata"].items()) == [("z", 1.0), ("a", [None])]
    assert api_only.client.submit("red", priority=1).queue_position == 1
    assert api_only.client.get(job["id"]).queue_position == 2


@pytest.mark.parametrize(("gpu_mb", "model"), [(0, "demo"), (12_000, "demo"), (24_000, "wan2.2-5b")])
def test_the_default_model_suits_the_fleets_gpus(api_only, gpu_mb, model):
    worker = Worker(id="w", state="idle", device="card", gpu_memory_mb=gpu_mb, model=None, notes=[], unfit={})
    FakeWorker(api_only).do(workers.report, worker, {}, 60)
    assert api_only.client.submit("red").model == model


def test_listing_pages_newest_first_and_filters(api_only):
    batch = api_only.client.submit_batch([{"prompt": str(number)} for number in range(5)])
    ids = [job.id for job in batch.jobs]
    other = api_only.client.cancel(api_only.client.submit("red")).id
    first = api_only.http.get("/v1/jobs", params={"limit": 4}).json()
    second = api_only.http.get("/v1/jobs", params={"limit": 4, "after": first["last_id"]}).json()
    assert [job["id"] for job in first["data"] + second["data"]] == [other, *reversed(ids)]
    assert first["has_more"]
    assert not second["has_more"]
    for query, count in [("status=canceled", 1), (f"batch={batch.id}", 5), ("model=sdxl", 0)]:
        assert len(api_only.http.get(f"/v1/jobs?{query}").json()["data"]) == count
    assert api_only.client.request("POST", f"/v1/batches/{batch.id}/cancel")["counts"] == {"canceled": 5}


def test_a_batch_with_one_bad_job_makes_none(api_only):
    reply = api_only.http.post("/v1/batches", json={"jobs": [{"prompt": "red"}, {"prompt": "red", "width": 64}]})
    assert reply.status_code == 422
    assert reply.json()["error"]["param"] == "jobs.1.width"
    assert api_only.sql("SELECT id FROM jobs") == []


def test_a_held_request_returns_when_the_job_ends(api_only):
    job = api_only.client.submit("red")
    with pytest.raises(TimeoutError):
        api_only.client.wait(job, timeout=0.2)
    with ThreadPoolExecutor() as pool, api_only.http.stream("GET", f"/v1/jobs/{job.id}/events") as stream:
        held = pool.submit(api_only.http.get, f"/v1/jobs/{job.id}", headers={"Prefer": "respond-async, wait=100"})
        events = iter(httpx2.EventSource(stream))
        assert next(events).event == "job.queued"
        fake_worker = FakeWorker(api_only)
        lease = fake_worker.claim()
        assert next(events).event == "job.started"
        assert not held.done()
        fake_worker.finish(lease)
        assert [event.event for event in events] == ["job.succeeded"]
        assert held.result().json()["status"] == "succeeded"
    assert api_only.client.cancel(job).status == "succeeded"
    with pytest.raises(Conflict):
        api_only.client.retry(job)


def test_a_held_submission_outlasts_a_lost_connection_so_that_nobody_repeats_it(api_only):
    cut_off = "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE relation = 'attempts'::regclass AND NOT granted"
    with ThreadPoolExecutor() as pool:
        held = pool.submit(api_only.http.post, "/v1/jobs", json={"prompt": "red"}, headers={"Prefer": "wait=100"})
        job_id = until(lambda: api_only.sql("SELECT id FROM jobs"))[0]["id"]
        with api_only.db.connect() as blocker, blocker.transaction():
            blocker.execute("LOCK attempts")
            FakeWorker(api_only).do(job_row.notify, job_id)
            until(lambda: blocker.execute(cut_off).fetchall())
        api_only.client.cancel(job_id)
        assert held.result().status_code == 202
        assert held.result().json().get("status") == "canceled"


def test_a_revoked_key_learns_nothing_more_from_a_stream_that_it_had_open(api_only, account):
    client, issued = account
    job = client.submit("red")
    headers = {"Authorization": f"Bearer {issued['key']}"}
    with api_only.http.stream("GET", f"/v1/jobs/{job.id}/events", headers=headers) as stream:
        events = iter(httpx2.EventSource(stream))
        assert next(events).event == "job.queued"
        api_only.client.revoke_key(issued["id"])
        FakeWorker(api_only).finish()
        assert list(events) == []


def test_a_batchs_webhook_is_part_of_what_its_idempotency_key_stands_for(api_only):
    def submit(path):
        return api_only.client.submit_batch([{"prompt": "red"}], idempotency_key="k", webhook={"url": hook + path}).id

    hook = "http://127.0.0.1:9/"
    assert submit("a") == submit("a")
    with pytest.raises(Conflict):
        submit("b")


def test_an_idempotency_key_makes_one_job_and_refuses_another_body(api_only, account):
    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(lambda _: api_only.client.submit("red", idempotency_key="k"), range(8)))
    assert len({(job.id, job.request["seed"]) for job in jobs}) == 1
    with pytest.raises(Conflict):
        api_only.client.submit("blue", idempotency_key="k")
    assert account[0].submit("red", idempotency_key="k").id != jobs[0].id


def test_another_accounts_ids_are_404_wherever_they_appear(api_only, account, tmp_path):
    path = tmp_path / "picture"
    path.write_bytes(b"picture")
    batch = api_only.client.submit_batch([{"prompt": "red", "webhook": {"url": "http://127.0.0.1:9"}}])
    file = api_only.client.upload(path)
    FakeWorker(api_only).finish()
    job = batch.jobs[0].id
    stranger = account[0]
    delivery = api_only.client.request("GET", f"/v1/jobs/{job}/deliveries")["data"][0]["id"]
    key = api_only.client.request("GET", "/v1/keys")["data"][0]["id"]
    routes = [f"GET /v1/jobs/{job}{tail}" for tail in ("", "/events", "/content", "/deliveries")]
    routes += [f"POST /v1/jobs/{job}/cancel", f"POST /v1/jobs/{job}/retry", f"DELETE /v1/jobs/{job}"]
    routes += [f"GET /v1/batches/{batch.id}/deliveries"]
    routes += [f"GET /v1/batches/{batch.id}", f"POST /v1/batches/{batch.id}/cancel", f"GET /v1/jobs?after={job}"]
    routes += [f"POST /v1/deliveries/{delivery}/redeliver", f"DELETE /v1/files/{file}"]
    for route in [*routes, f"DELETE /v1/keys/{key}", f"POST /v1/keys/{key}/rotate"]:
        with pytest.raises(NotFound):
            stranger.request(*route.split())
    for source in (job, file):
        with pytest.raises(NotFound):
            stranger.submit("red", inputs={"video": source})
    assert stranger.request("GET", f"/v1/jobs?batch={batch.id}")["data"] == []
    for route in ("GET /v1/workers", "POST /v1/keys", "POST /v1/models", "PATCH /v1/accounts/admin"):
        with pytest.raises(Forbidden):
            stranger.request(*route.split())


def test_reads_that_arrive_together_each_get_their_own_job_as_it_now_is(api_only, account):
    def cancel_and_read(client, stranger):
        job = client.submit("red").id
        before = client.get(job)
        with pytest.raises(NotFound):
            stranger.get(job)
        client.cancel(job)
        return before.id == job, before.status, client.get(job).status

    clients = [api_only.client, account[0]] * 20
    with ThreadPoolExecutor(16) as pool:
        assert set(pool.map(cancel_and_read, clients, reversed(clients))) == {(True, "queued", "canceled")}


def test_a_batch_too_large_for_one_statement_keeps_its_order(api_only):
    names = [str(number) for number in range(120)]
    batch = api_only.client.submit_batch({"prompt": "red " * 2500, "name": name} for name in names)
    assert [job.request["name"] for job in batch.jobs] == names
