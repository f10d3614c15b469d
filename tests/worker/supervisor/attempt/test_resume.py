"""Going on from stored work, some of which the bucket has lost or damaged."""

import json
import random

import pytest

from farm.server.jobs import checkpoints
from tests.support.attempts import DAMAGES, damage

pytestmark = pytest.mark.slow

WINDOWS = 4
VIDEO = {"prompt": "red", "seconds": 8, "seed": 1}

_undisturbed = {}


def hashes(job):
    assert job.status == "succeeded", job.error
    return [output.sha256 for output in job.outputs]


def undisturbed(harness, **request):
    """The hashes of a request's outputs when nothing goes wrong. Each request is rendered once."""
    key = json.dumps(request, sort_keys=True)
    if key not in _undisturbed:
        job, _ = harness.finish(harness.site.client.submit(**request))
        _undisturbed[key] = hashes(job)
    return _undisturbed[key]


def interrupted(harness, windows, **request):
    job = harness.site.client.submit(**request)
    painted = []
    while len(painted) < windows:
        painted += harness.run(most_parts=windows - len(painted)).painted
    assert painted == list(range(windows))
    return job


def forget_hashes(harness):
    """Make the objects' rows as they were before sizes and hashes were recorded."""
    harness.worker.do(lambda tx: tx.run("UPDATE objects SET bytes = NULL, content_sha256 = NULL"))


@pytest.mark.parametrize("how", DAMAGES)
def test_a_retry_renders_again_from_a_damaged_window(harness, how):
    job = interrupted(harness, 3, **VIDEO)
    harness.site.client.cancel(job)
    harness.sweep()
    damage(harness.bucket, harness.keys(job, "stream", 1)[0], how)

    done, painted = harness.finish(harness.site.client.retry(job))

    assert hashes(done) == undisturbed(harness, **VIDEO)
    # Altered bytes show only when the window is read, to assemble the output.
    assert painted == ([3, 1, 2, 3] if how == "altered" else [1, 2, 3])
    assert done.segments == WINDOWS


@pytest.mark.parametrize("how", DAMAGES)
def test_a_job_goes_back_to_the_last_window_whose_carry_is_good(harness, how):
    job = interrupted(harness, 3, **VIDEO)
    damage(harness.bucket, harness.keys(job, "carry", 2)[0], how)

    done, painted = harness.finish(job)

    assert painted == [2, 3]
    assert hashes(done) == undisturbed(harness, **VIDEO)


@pytest.mark.parametrize("gpus", [1, 2])
def test_with_no_carry_left_only_the_damaged_output_starts_again(harness, gpus):
    job = interrupted(harness, WINDOWS + 3, **VIDEO, n=2, gpus=gpus)
    damage(harness.bucket, harness.keys(job, "piece", WINDOWS + 1)[0], "missing")
    harness.worker.do(lambda tx: tx.run("DELETE FROM artifacts WHERE role = 'carry'"))

    done, painted = harness.finish(job)

    assert painted == [4, 5, 6, 7]
    assert hashes(done) == undisturbed(harness, **VIDEO, n=2)


@pytest.mark.parametrize("seed", range(4))
def test_the_outputs_are_the_same_whatever_is_damaged_between_attempts(harness, seed):
    chance = random.Random(seed)
    request = VIDEO | {"seconds": 6, "n": chance.choice([1, 2]), "format": chance.choice(["mp4", "frames"])}
    job = interrupted(harness, 2, **request)
    for role in chance.choices(["stream", "piece", "carry"], k=3):
        keys = [key for key in harness.keys(job, role) if harness.bucket.size(key)]
        if keys:
            damage(harness.bucket, chance.choice(keys), chance.choice(DAMAGES))
        if harness.site.client.get(job).status == "queued":
            harness.run(most_parts=chance.randrange(3))

    done, _ = harness.finish(job)

    assert hashes(done) == undisturbed(harness, **request)


@pytest.mark.parametrize(("role", "how"), [("stream", None), ("stream", "cut short"), ("carry", "cut short")])
def test_work_stored_with_no_hash_is_judged_by_its_content(harness, role, how):
    job = interrupted(harness, 3, **VIDEO)
    forget_hashes(harness)
    if how:
        damage(harness.bucket, harness.keys(job, role, 2)[0], how)

    done, painted = harness.finish(job)

    assert set(painted) == ({2, 3} if how else {3})
    assert hashes(done) == undisturbed(harness, **VIDEO)


@pytest.mark.parametrize("how", DAMAGES)
def test_a_journal_is_replayed_only_up_to_a_damaged_chunk(harness, how):
    job = harness.site.client.submit(**VIDEO)
    harness.run(most_parts=1, journal_chunks=3)
    damage(harness.bucket, harness.keys(job, "journal")[1], how)
    assert harness.run().replays == [0]


def test_a_window_that_is_rendered_again_counts_as_progress(harness):
    job = interrupted(harness, 3, **VIDEO)
    damage(harness.bucket, harness.keys(job, "stream", 0)[0], "missing")
    harness.run(most_parts=1)
    (row,) = harness.site.sql(
        "SELECT checkpoint, checkpoint_before FROM jobs JOIN attempts ON job_id = id WHERE number = 2"
    )
    assert row["checkpoint"] > row["checkpoint_before"]


def test_a_bucket_that_loses_every_window_does_not_keep_a_job_for_ever(harness, monkeypatch):
    monkeypatch.setattr(checkpoints, "MOST_REPAIRS", 2)
    job = harness.site.client.submit(**VIDEO)
    for _ in range(4):
        harness.run(most_parts=1)
        damage(harness.bucket, harness.keys(job, "stream", 0)[0], "missing")
    assert "Check the object store" in harness.site.client.get(job).error.message
