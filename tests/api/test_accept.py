"""The files that a job brings with it last as long as the job does."""

import io
import random
from urllib.parse import quote_from_bytes

import pytest

from farm.server.jobs import artifacts, removal
from farm.server.storage import ledger
from farm.spec.errors import NotFound
from tests.support.fake_worker import FakeWorker
from tests.support.small_files import PNG, data_url

BRINGING = {"prompt": "red", "inputs": {"image": data_url(PNG)}}


@pytest.fixture
def worker(api_only):
    return FakeWorker(api_only)


def input_key(worker, job_id):
    (artifact,) = worker.do(artifacts.of, job_id, ["input"])
    return artifact.key


def survives_a_sweep(worker, key):
    ledger.sweep(worker.db, worker.bucket, most=10_000)
    try:
        worker.bucket.read(key)
    except NotFound:
        return False
    return True


def delete(api_only, job_id):
    api_only.http.delete(f"/v1/jobs/{job_id}").raise_for_status()


def uploaded_keys(api_only):
    return {row["key"] for row in api_only.sql("SELECT key FROM objects WHERE key LIKE '%%/files/%%'")}


def test_a_data_url_is_a_file_until_its_job_is_deleted(api_only, worker):
    job = api_only.client.submit(**BRINGING)
    key = input_key(worker, job.id)
    worker.finish()
    assert survives_a_sweep(worker, key)

    borrower = api_only.client.submit("red", inputs=job.request["inputs"])
    delete(api_only, job.id)
    assert survives_a_sweep(worker, key)
    delete(api_only, borrower.id)
    assert not survives_a_sweep(worker, key)


def test_a_forms_file_goes_when_its_job_expires(api_only, worker):
    form = {"data": {"prompt": "red"}, "files": {"input_reference": io.BytesIO(PNG)}}
    job_id = api_only.http.post("/v1/videos", **form).raise_for_status().json()["id"]
    key = input_key(worker, job_id)
    worker.finish()
    worker.do(lambda tx: tx.run("UPDATE jobs SET expires_at = now()"))
    worker.do(removal.delete_expired)
    assert not survives_a_sweep(worker, key)


@pytest.mark.parametrize("order", [1, -1], ids=["original first", "retry first"])
def test_a_retry_shares_what_the_job_brought(api_only, worker, order):
    job = api_only.client.cancel(api_only.client.submit(**BRINGING))
    key = input_key(worker, job.id)
    first, last = [job, api_only.client.retry(job)][::order]
    delete(api_only, first.id)
    assert api_only.sql("SELECT FROM files WHERE id = %(id)s", id=last.request["inputs"]["image"])
    delete(api_only, last.id)
    assert not survives_a_sweep(worker, key)


def test_an_upload_outlives_the_jobs_that_name_it(api_only, worker):
    file_id = api_only.http.post("/v1/files", files={"file": PNG}).json()["id"]
    job = api_only.client.submit("red", inputs={"image": file_id})
    key = input_key(worker, job.id)
    delete(api_only, job.id)
    assert survives_a_sweep(worker, key)


def test_each_job_of_a_batch_takes_only_its_own_file_with_it(api_only, worker):
    batch = api_only.client.request("POST", "/v1/batches", json={"jobs": [{"prompt": "red"}, BRINGING, BRINGING]})
    _, first, second = (job["id"] for job in batch["jobs"])
    keys = [input_key(worker, first), input_key(worker, second)]
    worker.finish()
    worker.finish()
    worker.finish()
    delete(api_only, first)
    assert [survives_a_sweep(worker, key) for key in keys] == [False, True]


@pytest.mark.parametrize("bad", [{"model": "absent"}, {"inputs": {"image": "data:no comma"}}])
def test_a_refused_submission_leaves_nothing(api_only, worker, bad):
    before = uploaded_keys(api_only)
    reply = api_only.http.post("/v1/batches", json={"jobs": [BRINGING, BRINGING | bad]})
    assert reply.status_code == 422
    assert not any(survives_a_sweep(worker, key) for key in uploaded_keys(api_only) - before)


def test_a_repeated_submission_stores_its_file_once(api_only):
    before = uploaded_keys(api_only)
    replies = [api_only.http.post("/v1/jobs", json=BRINGING, headers={"Idempotency-Key": "once"}) for _ in range(2)]
    assert replies[0].json()["id"] == replies[1].json()["id"]
    assert len(uploaded_keys(api_only) - before) == 1


def test_a_long_percent_encoded_data_url_arrives_whole(api_only, worker):
    content = PNG + random.Random(0).randbytes(100_000)
    job = api_only.client.submit("red", inputs={"image": f"data:,{quote_from_bytes(content)}"})
    assert b"".join(worker.bucket.read(input_key(worker, job.id))[1]) == content
