"""What an idempotency key stands for, and for how long."""

import hashlib
import json

import pytest

from farm.server.jobs.idempotency import digest_of
from farm.spec.request import JobRequest


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_digest_is_that_of_the_whole_submission_as_json(count):
    requests = [JobRequest(prompt="é", metadata={"z": 1, "a": 2})] * count
    content = ["/v1/batches", [{"prompt": "é", "metadata": {"z": 1, "a": 2}}] * count]
    expected = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    assert digest_of("/v1/batches", requests) == expected


def test_a_batchs_key_lasts_until_its_last_job_is_deleted(api_only):
    def submit():
        return api_only.client.submit_batch([{"prompt": "red"}] * 2, idempotency_key="outlasting")

    batch = submit()
    first, second = (job.id for job in batch.jobs)
    api_only.client.request("DELETE", f"/v1/jobs/{first}")
    repeat = submit()
    assert [job.id for job in repeat.jobs] == [second]
    assert repeat.submitted == [first, second]
    api_only.client.request("DELETE", f"/v1/jobs/{second}")
    assert submit().id != batch.id
