"""A job that starts from a picture and names no size is rendered in that picture's shape."""

from functools import partial

import pytest
from PIL import ExifTags, Image

from farm.server.jobs import transitions
from farm.server.models import registry
from farm.spec.card import NewModel
from farm_worker.media.pictures import encode_picture
from farm_worker.protocol import Loaded
from tests.support import attempts
from tests.support.harness import Receiver
from tests.support.small_files import data_url

pytestmark = pytest.mark.slow

JOB = {"model": "any-size", "prompt": "red", "seconds": 3}
TALL = (96, 160)
"""The nearest to 9:16 at the model's 128 x 128, in multiples of 32."""


@pytest.fixture(autouse=True)
def model_of_any_size(harness, monkeypatch):
    card = attempts.CARD.model_copy(update={"sizes": None})
    worker = harness.worker
    worker.do(registry.add, NewModel(name=JOB["model"], source="/models/any-size"))
    config = worker.do(registry.get, JOB["model"])
    worker.do(registry.publish_card, config, card)
    monkeypatch.setattr(harness, "claim", partial(harness.claim, model=Loaded(config, card)))
    yield
    worker.do(lambda tx: tx.run("DELETE FROM jobs"))
    worker.do(registry.remove, JOB["model"], None)


def phones_portrait():
    """It is stored lying on its side."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encode_picture(Image.new("RGB", (320, 180)), "jpeg", exif=exif)


def rendered_size(harness, job):
    done, _ = harness.finish(job)
    assert done.status == "succeeded", done.error
    (output,) = done.outputs
    assert (done.request["width"], done.request["height"]) == (output.width, output.height)
    return output.width, output.height


@pytest.mark.parametrize("as_source", [bytes, data_url], ids=["upload", "data URL"])
def test_a_portrait_gives_a_portrait(harness, as_source):
    job = harness.site.client.submit(**JOB, inputs={"image": as_source(phones_portrait())})
    assert "width" not in job.request
    assert rendered_size(harness, job) == TALL


def test_a_url_is_fetched_once_and_later_attempts_keep_its_shape(harness):
    answers = [phones_portrait()]
    with Receiver(lambda request: request.reply(200, answers.pop())) as host:
        job = harness.site.client.submit(**JOB, inputs={"image": host.url})
        assert harness.run(most_parts=1).painted == [0]
        assert rendered_size(harness, job) == TALL


@pytest.mark.parametrize("name", ["video", "image"])
def test_a_job_that_waits_for_a_portrait_clip_has_its_shape(harness, name):
    client = harness.site.client
    first = client.submit(**JOB, inputs={"image": phones_portrait()})
    sequel = client.submit(**JOB, inputs={name: first})
    harness.finish(first)
    harness.worker.do(transitions.advance_stages)
    assert rendered_size(harness, sequel) == TALL


def test_a_size_that_is_asked_for_is_kept(harness):
    job = harness.site.client.submit(**JOB, width=160, height=96, inputs={"image": phones_portrait()})
    assert rendered_size(harness, job) == (160, 96)
