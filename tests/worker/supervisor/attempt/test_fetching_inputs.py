"""A job keeps the inputs that it first had."""

import base64
import io

import pytest
from PIL import Image

from tests.support.attempts import DAMAGES, damage
from tests.support.harness import Receiver

pytestmark = pytest.mark.slow

VIDEO = {"prompt": "red", "seconds": 4, "seed": 1}


def picture(grey):
    content = io.BytesIO()
    Image.new("RGB", (128, 128), (grey, grey, grey)).save(content, "png")
    return content.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


@pytest.fixture
def host():
    """Serves its `content`, or 404 when that is None."""

    def answer(request):
        return request.reply(200, server.content) if server.content else request.reply(404)

    with Receiver(answer) as server:
        server.content = picture(10)
        yield server


def submit(harness, source, **fields):
    return harness.site.client.submit(**VIDEO, **fields, inputs={"image": source})


def hashes(harness, job):
    done, _ = harness.finish(job)
    assert done.status == "succeeded", done.error
    return [output.sha256 for output in done.outputs]


@pytest.mark.parametrize("later", [None, picture(200)], ids=["expired", "changed"])
def test_a_url_is_fetched_once_across_a_hand_back_and_a_retry(harness, host, later):
    wanted = hashes(harness, submit(harness, host.url, n=2))
    job = submit(harness, host.url, n=2)
    harness.run(most_parts=1)
    host.content = later
    assert harness.run(most_parts=1).painted == [1]
    harness.site.client.cancel(job)
    retried = harness.site.client.retry(job)
    assert hashes(harness, retried) == wanted
    assert retried.request["inputs"] == {"image": host.url}


def test_a_retry_fetches_again_a_url_that_gave_a_bad_file(harness, host):
    host.content = b"<html>Sign in</html>"
    failed, _ = harness.finish(submit(harness, host.url))
    assert failed.error.code == "invalid_request"
    host.content = picture(10)
    assert hashes(harness, harness.site.client.retry(failed))


@pytest.mark.parametrize(("grey", "rendered_again"), [(10, [1, 2, 3]), (200, [1, 0, 1, 2, 3])])
def test_a_lost_copy_is_fetched_again_and_never_joined_to_other_work(harness, host, grey, rendered_again):
    job = submit(harness, host.url, n=2)
    harness.run(most_parts=1)
    damage(harness.bucket, harness.keys(job, "input")[0], "missing")
    host.content = picture(grey)
    _, painted = harness.finish(job)
    assert painted == rendered_again
    assert hashes(harness, job) == hashes(harness, submit(harness, host.url, n=2))


@pytest.mark.parametrize("how", DAMAGES)
def test_a_damaged_upload_fails_its_job_and_is_named(harness, how):
    job = submit(harness, data_url(picture(10)))
    damage(harness.bucket, harness.keys(job, "input")[0], how)
    failed, painted = harness.finish(job)
    assert failed.error.code == "not_found"
    assert failed.error.message.startswith("inputs.image: ")
    assert painted == []
