"""Real attempts at the parts of one job, which end in any order."""

import random
from dataclasses import replace

import pytest

from tests.support import small_files
from tests.support.attempts import CARD, DAMAGES, DEMO, Painter, damage
from tests.support.harness import Receiver

pytestmark = pytest.mark.slow

REQUEST = {"prompt": "red", "seconds": 4, "n": 3, "seed": 1}
"""Two windows for each output."""


def hashes(job):
    assert job.status == "succeeded", job.error
    return [output.sha256 for output in job.outputs]


def as_one_part(harness, **request):
    job, _ = harness.finish(harness.site.client.submit(**request, gpus=1))
    assert len(job.attempts) == 1
    return hashes(job)


@pytest.mark.parametrize("seed", range(3))
def test_the_outputs_are_one_workers_in_whatever_order_the_parts_end(harness, seed):
    chance = random.Random(seed)
    request = REQUEST | {"format": chance.choice(["mp4", "frames"])}
    job = harness.site.client.submit(**request)
    painters = [Painter(most_parts=chance.choice([1, None]), journal_chunks=1) for _ in range(3)]
    attempts = [harness.claim(painter, worker=f"worker-{index}") for index, painter in enumerate(painters)]
    for attempt in chance.sample(attempts, 3):
        assert harness.site.client.get(job).outputs == []
        attempt.run()

    done, painted_later = harness.finish(job)

    assert sorted([*(number for painter in painters for number in painter.painted), *painted_later]) == list(range(6))
    assert hashes(done) == as_one_part(harness, **request)
    assert done.metrics.max_gpus == 3


def test_one_parts_window_leaves_another_parts_journal(harness):
    job = harness.site.client.submit(**REQUEST)
    first = harness.claim(Painter())
    harness.run(most_parts=0, journal_chunks=2)
    first.run()
    assert harness.run().replays == [0, 1]
    assert harness.site.client.get(job).segments == 2


@pytest.mark.parametrize("how", DAMAGES)
def test_a_finished_part_that_the_bucket_spoils_is_redone_alone(harness, how):
    job = harness.site.client.submit(**REQUEST)
    harness.run()
    harness.run()
    damage(harness.bucket, harness.keys(job, "stream", 1)[0], how)

    done, painted = harness.finish(job)

    assert painted == [4, 5, 1]
    assert hashes(done) == as_one_part(harness, **REQUEST)


def test_a_retry_renders_only_what_no_part_had_stored(harness):
    job = harness.site.client.submit(**REQUEST)
    harness.claim(Painter())
    harness.run()
    harness.run(most_parts=1)
    harness.site.client.cancel(job)

    done, painted = harness.finish(harness.site.client.retry(job))

    assert painted == [0, 1, 5]
    assert hashes(done) == as_one_part(harness, **REQUEST)


def test_parts_never_mix_two_versions_of_a_model(harness):
    job = harness.site.client.submit(**REQUEST)
    harness.run()
    newer = replace(DEMO, card=CARD.model_copy(update={"revision": "newer"}))
    with_old_weights = harness.claim(Painter())
    harness.claim(Painter(), model=newer).run()
    assert with_old_weights.run().how == "stopped"

    painter = Painter()
    harness.claim(painter, model=newer).run()

    assert painter.painted == list(range(6))
    assert harness.site.client.get(job).status == "succeeded"


def test_a_url_is_fetched_once_for_all_the_parts(harness):
    fetches = []

    def serve(request):
        fetches.append(request.path)
        return request.reply(200, small_files.PNG)

    with Receiver(serve) as host:
        job = harness.site.client.submit(**REQUEST, inputs={"image": host.url})
        first = harness.claim(Painter(most_parts=0))
        assert harness.worker.claim() is None
        first.run()
        for attempt in [harness.claim(Painter()) for _ in range(3)]:
            attempt.run()
    assert len(hashes(harness.site.client.get(job))) == 3
    assert fetches == ["/"]
