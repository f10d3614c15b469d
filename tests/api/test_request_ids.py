"""Every reply has a request id, which the jobs that it made keep."""

import re

import httpx2
import pytest

from farm import InvalidRequest, NotFound

MADE = re.compile(r"req_[0-9a-f]{24}")


@pytest.mark.parametrize("path", ["/healthz", "/v1/jobs", "/nowhere", "/"])
def test_each_reply_has_an_id_of_its_own(api_only, path):
    first, second = (httpx2.get(api_only.url + path).headers["X-Request-Id"] for _ in range(2))
    assert MADE.fullmatch(first)
    assert first != second


@pytest.mark.parametrize("given", ["12345", "1e5", "true", "Root=1-67891233-abcdef;Sampled=1", "x" * 128])
def test_a_callers_id_stays_as_it_was_written(api_only, given):
    reply = api_only.http.post("/v1/jobs", json={"prompt": "red"}, headers={"X-Request-Id": given})
    assert reply.headers["X-Request-Id"] == reply.json()["request_id"] == given
    assert (given, reply.json()["id"]) in [
        (line["request_id"], line.get("job")) for line in api_only.logged("api", "accepted")
    ]


@pytest.mark.parametrize("given", [b"", b"x" * 129, b"two words", b'<b>"', b"\xc3\xa9", b"a\tb"])
def test_an_id_that_is_not_sane_is_replaced(api_only, given):
    reply = api_only.http.post("/v1/jobs", json={"prompt": "red"}, headers={"X-Request-Id": given})
    assert MADE.fullmatch(reply.headers["X-Request-Id"])
    assert reply.json()["request_id"] == reply.headers["X-Request-Id"]


def test_a_repeat_keeps_the_first_id_and_a_retry_has_its_own(api_only):
    client = api_only.client
    job = client.submit("red", idempotency_key="traced", request_id="first")
    assert client.submit("red", idempotency_key="traced", request_id="second").request_id == "first"
    assert client.retry(client.cancel(job), request_id="third").request_id == "third"


def test_the_client_gives_a_refusals_id_and_refuses_one_that_would_be_dropped(api_only):
    with pytest.raises(NotFound) as refusal:
        api_only.client.get("job_0")
    assert MADE.fullmatch(refusal.value.request_id)
    with pytest.raises(InvalidRequest, match="request_id"):
        api_only.client.submit("red", request_id="two words")
