"""Whatever is sent, the answer is a clear refusal and never a 500."""

import json
import math
import subprocess
import sys
from itertools import product

import pytest

from farm.spec import limits
from farm.spec.request import JobRequest
from tests.support.harness import Site

REFUSALS = {
    '"num_inference_step": 3': ("num_inference_step", "Did you mean 'num_inference_steps'?"),
    '"negative_prompt": "a\\u0000b"': ("negative_prompt", "NUL"),
    '"negative_prompt": "\\ud800"': ("negative_prompt", ""),
    '"\\ud800": 1': ("\\ud800", "no such field"),
    '"metadata": {"\\u0000": 1}': ("metadata", "NUL"),
    '"metadata": {"a": ["\\udc00"]}': ("metadata", "surrogate"),
    '"metadata": {"a": NaN}': ("metadata", "finite"),
    '"metadata": {"a": 1e999}': ("metadata", "finite"),
    f'"metadata": {{"a": {"[" * 30}{"]" * 30}}}': ("metadata", "levels"),
    f'"metadata": {{"a": {"[" * 900}{"]" * 900}}}': ("metadata", "levels"),
    f'"metadata": {{"a": "{"x" * 20000}"}}': ("metadata", "limit"),
    f'"metadata": {"[" * 100_000}': (None, "nests too deeply"),
    '"guidance_scale": NaN': ("guidance_scale", "finite"),
    f'"seed": {10**30}': ("seed", ""),
    f'"seconds": {10**400}': ("seconds", ""),
    f'"seed": {"9" * 5000}': (None, "not valid JSON"),
    f'"negative_prompt": "{"x" * 10001}"': ("negative_prompt", "10000"),
    '"width": 8192, "height": 8192': ("width", "pixels"),
    '"width": 256': ("width", "can't draw 256x128, only 128x128"),
    '"height": 64': ("height", "can't draw"),
    '"num_inference_steps": 1001': ("num_inference_steps", "1000"),
    '"num_frames": 100001': ("num_frames", "100000"),
    '"seconds": 3600, "fps": 60': ("seconds", "100000 frames"),
    '"seconds": 0.01': ("seconds", "shorter than one frame"),
    '"seconds": 1, "num_frames": 8': ("seconds", "not both"),
    '"scenes": [{"prompt": "a", "seconds": 1}]': ("scenes", "Drop prompt"),
    '"format": "png"': ("format", "makes video"),
    '"format": "frames", "crf": 20': ("crf", "mp4 only"),
    '"compute_share": 0.5': ("compute_share", "`fast` only"),
    '"loras": [{"name": "ink"}, {"name": "ink"}]': ("loras", "once"),
    '"model": "dmeo"': ("model", "Did you mean 'demo'?"),
    '"model": "../weights"': ("model", ""),
    '"params": {"guidance_scale_2": 1}': ("params.guidance_scale_2", "no such argument"),
    '"params": {"width": 1}': ("params.width", "field of the request"),
    '"inputs": {"image": "/tmp/picture.png"}': ("inputs.image", "POST /v1/files"),
    '"inputs": {"image": "data:;base64,a"}': ("inputs.image", "data URL"),
    '"inputs": {"mask": "data:,a"}': ("inputs.mask", "no such input"),
    '"inputs": {"image": "http://127.0.0.2/"}': ("inputs.image", "FARM_OUTBOUND_ALLOW"),
    '"webhook": {"url": "http://127.0.0.2/"}': ("webhook.url", "FARM_OUTBOUND_ALLOW"),
    '"webhook": {"url": "ftp://127.0.0.1/"}': ("webhook.url", "http"),
    '"webhook": {"url": "http://127.0.0.1/", "events": ["job.done"]}': ("webhook.events.0", "job.succeeded"),
}


@pytest.mark.parametrize("fields", REFUSALS, ids=lambda fields: fields[:40])
def test_a_bad_request_is_422_and_names_the_field(api_only, fields):
    reply = api_only.http.post("/v1/jobs", content=f'{{"prompt": "red", {fields}}}')
    param, words = REFUSALS[fields]
    assert reply.status_code == 422, reply.text
    assert reply.json()["error"]["param"] == param
    assert words in reply.json()["error"]["message"]
    assert len(reply.text) < 1000


@pytest.mark.parametrize("body", [b"", b"[]", b'"text"', b"\xff\xfe\x00", b"prompt=red"])
def test_a_body_that_is_no_request_is_422(api_only, body):
    assert api_only.http.post("/v1/jobs", content=body).status_code == 422


@pytest.mark.parametrize("path", ["/v1/jobs/%00", "/v1/jobs?model=%00", "/v1/jobs?limit=0", "/v1/jobs?statsu=queued"])
def test_a_bad_address_is_422(api_only, path):
    assert api_only.http.get(path).status_code == 422


@pytest.mark.slow
def test_no_field_turns_an_awkward_value_into_a_500(api_only):
    awkward = [
        "\0",
        "\ud800",
        "data:,\ud800",
        "job_\0",
        "http://\0/",
        "http://xn--/",
        math.nan,
        math.inf,
        10**400,
        5e-324,
        [],
        {},
    ]
    nests = [{name: "?"} for name in JobRequest.model_fields]
    nests += [{name: {"image": "?"}} for name in ("inputs", "params")] + [{"inputs": {"?": "job_1"}}]
    nests += [{"webhook": {"url": "?"}}, {"webhook": {"url": "http://127.0.0.1:9", "events": ["?"]}}]
    nests += [{"prompt": None, "scenes": [{"prompt": "a", "seconds": 1, name: "?"}]} for name in ("prompt", "seconds")]
    for number, (nest, value) in enumerate(product(nests, awkward)):
        body = json.dumps({"prompt": "red"} | nest).replace('"?"', json.dumps(value))
        reply = api_only.http.post("/v1/jobs", content=body, headers={"Idempotency-Key": str(number)})
        assert reply.status_code in (202, 404, 422), body


def test_nesting_just_short_of_the_parsers_own_limit_is_422(api_only):
    for depth in range(950, 1000):
        body = f'{{"metadata": {{"a": {"[" * depth}{"]" * depth}}}}}'
        assert api_only.http.post("/v1/jobs", content=body).status_code == 422


def test_an_upload_that_is_not_a_file_is_422(api_only):
    for form in ({"file": "text"}, {}):
        assert api_only.http.post("/v1/files", data=form).json()["error"]["param"] == "file"


def test_a_body_or_a_batch_past_the_limit_is_refused(api_only):
    body = b" " * (limits.BODY_BYTES + 1)
    for content in (body, iter([body])):
        assert api_only.http.post("/v1/jobs", content=content).json()["error"]["code"] == "too_large"
    reply = api_only.http.post("/v1/batches", json={"jobs": [{"prompt": "red"}] * (limits.BATCH_JOBS + 1)})
    assert reply.status_code == 422
    assert reply.json()["error"]["param"] == "jobs"


def test_the_reference_is_served_without_a_cdn(api_only):
    page = api_only.http.get("/docs", follow_redirects=True)
    assert "swagger-ui" in page.text
    assert "https://" not in page.text
    assert "/v1/jobs/{id}/cancel" in api_only.http.get("/openapi.json").json()["paths"]


KEEP_THE_FIRST_KEY = """
CREATE FUNCTION unchanged() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN OLD; END';
CREATE TRIGGER keep BEFORE UPDATE ON keys FOR EACH ROW WHEN (OLD.id = '{id}') EXECUTE FUNCTION unchanged()"""
"""Schemathesis lists the keys and revokes its own, after which most routes would only answer 401."""


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(servers, tmp_path):
    """No worker or keeper runs here, so the URLs that it makes up are never contacted."""
    with Site(servers) as site:
        with site.db.begin() as tx:
            tx.run(KEEP_THE_FIRST_KEY.format(id=tx.one(str, "SELECT id FROM keys")))
        site.start("api")
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{site.url}/openapi.json"]
        command += ["--seed=1", "--max-examples=6", "--phases=examples,coverage,fuzzing"]
        command += ["--checks=not_a_server_error,response_schema_conformance"]
        # Events and Prefer would wait for a render.
        command += ["--exclude-path-regex=/events$", "-H", "Prefer: wait=0", "-H", f"Authorization: Bearer {site.key}"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:]
        assert site.http.get("/v1/jobs").is_success, done.stdout[-6000:]
        assert site.sql("SELECT FROM jobs_seq_seq WHERE is_called")  # it made a job, and may have deleted it since
        assert "request_failed" not in site.log("api")
