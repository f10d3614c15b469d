"""Retrying the jobs of a batch."""

import pytest

from farm import InvalidRequest
from tests.support.customers import customer


def test_a_refusal_names_the_job_that_cannot_be_retried(api_only):
    with customer(api_only) as client:
        batch = client.submit_batch([{"prompt": "red"}, {"prompt": "blue", "priority": 5}])
        client.cancel_batch(batch)
        api_only.client.set_limits(client.name, max_priority=0)
        with pytest.raises(InvalidRequest, match=batch.jobs[1].id) as refusal:
            client.request("POST", f"/v1/batches/{batch.id}/retry")
        assert refusal.value.param == "priority"
