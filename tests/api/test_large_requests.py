"""Large bodies are bounded, and large replies are made a page at a time."""

import json
import secrets

import pytest

from farm.spec import limits
from tests.support.fake_worker import FakeWorker


def large_request():
    return {"prompt": "red", "n": 4, "metadata": {"notes": secrets.token_hex(8000)}}


@pytest.mark.slow
def test_a_batch_is_read_no_faster_than_its_client_takes_it(api_only):
    requests = [large_request() for _ in range(600)]
    batch = api_only.client.submit_batch(requests)
    assert [job.metadata for job in batch.jobs] == [request["metadata"] for request in requests]

    with api_only.http.stream("GET", f"/v1/batches/{batch.id}") as reply:
        api_only.client.cancel(batch.jobs[-1])
        read = json.loads(reply.read())
    assert [job["id"] for job in read["jobs"]] == [job.id for job in batch.jobs]
    assert read["jobs"][-1]["status"] == "canceled"
    assert read["counts"] == {"queued": 599, "canceled": 1}


@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/videos"])
def test_a_list_is_the_same_whatever_its_pages(api_only, path):
    batch = api_only.client.submit_batch([{"prompt": "red"}] * 200 + [large_request()])
    newest_first = [job.id for job in reversed(batch.jobs)]
    for limit in (1, 100, 200, 201, 1000):
        page = api_only.http.get(path, params={"limit": limit}).json()
        assert [job["id"] for job in page["data"]] == newest_first[:limit]
        assert page["last_id"] == newest_first[:limit][-1]
        assert page["has_more"] == (limit < 201)


def test_a_job_with_a_large_request_is_whole_however_it_is_read(api_only):
    request = large_request()
    job = api_only.client.submit(**request)
    FakeWorker(api_only).finish()
    for read in (job, api_only.client.wait(job), *api_only.client.stream(job)):
        assert read.metadata == request["metadata"]


def test_a_body_of_millions_of_empty_values_is_too_large(api_only):
    body = b'{"metadata": {"a": [%s[]]}}' % (b"[]," * limits.BODY_VALUES)
    assert api_only.http.post("/v1/jobs", content=body).status_code == 413


@pytest.mark.parametrize("path", ["/v1/videos", "/v1/files"])
def test_a_form_of_too_many_fields_is_too_large(api_only, path):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert api_only.http.post(path, content=b"a=1&" * 10_000, headers=headers).status_code == 413
