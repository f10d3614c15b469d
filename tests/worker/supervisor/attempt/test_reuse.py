"""A job that reuses another renders only what changed, and comes out as it would have with no reuse."""

import io
from dataclasses import replace

import av
import numpy as np
import pytest

from farm import FarmError
from farm.server.queue import timings
from tests.support import clips, small_files
from tests.support.attempts import CARD, DEMO, Painter, damage
from tests.support.films import picture, whole_stream
from tests.support.media import write_tone

pytestmark = pytest.mark.slow

FIRST = {"prompt": "red", "seconds": 4, "seed": 1}
SEQUEL = {"prompt": "green", "seconds": 1}
SECOND = {"prompt": "blue", "seconds": 2, "image": small_files.data_url(picture(50))}
THIRD = {"prompt": "white", "seconds": 1, "cut": True}
FILM = [FIRST, SEQUEL, SECOND, THIRD]
"""Windows 0 and 1; 2, which carries on from them; 3; and 4."""


def render(harness, scenes=FILM, **fields):
    job, painted = harness.finish(harness.site.client.submit(scenes=scenes, **fields))
    assert job.status == "succeeded", job.error
    return job, painted


@pytest.mark.parametrize(
    ("scenes", "fields", "rendered"),
    [
        ([FIRST, SEQUEL, SECOND | {"prompt": "black"}, THIRD], {}, [3]),
        ([FIRST, SEQUEL, SECOND | {"image": small_files.data_url(picture(60))}, THIRD], {}, [3]),
        ([FIRST, SEQUEL | {"negative_prompt": "red"}, SECOND, THIRD], {"gpus": 1}, [2]),
        ([FIRST | {"seed": 2}, SEQUEL, SECOND, THIRD], {}, [0, 1, 2]),
        ([FIRST | {"seconds": 3}, SEQUEL, SECOND, THIRD], {}, [1, 2]),
        ([THIRD], {"n": 2}, [1]),
        ([THIRD], {"num_inference_steps": 3}, [0]),
    ],
)
def test_only_what_changed_is_rendered_with_what_carries_on_from_it(harness, scenes, fields, rendered):
    earlier, _ = render(harness)

    changed, painted = render(harness, scenes, reuse=earlier, **fields)

    afresh, every_window = render(harness, scenes, seed=earlier.request["seed"], **fields | {"gpus": 1})
    assert painted == rendered
    assert changed.metrics.reused_windows == len(every_window) - len(rendered)
    assert [output.sha256 for output in changed.outputs] == [output.sha256 for output in afresh.outputs]


@pytest.mark.parametrize("file_format", ["mp4", "mov", "frames"])
def test_shots_may_move_under_a_new_soundtrack(harness, tmp_path, file_format):
    write_tone(tmp_path / "music.wav")
    earlier, _ = render(harness, [FIRST, THIRD], format=file_format, seed=7)
    fields = {"format": file_format, "seed": 7, "inputs": {"soundtrack": tmp_path / "music.wav"}}
    scenes = [THIRD, FIRST | {"cut": True}]

    moved, painted = render(harness, scenes, reuse=earlier, **fields)
    harness.site.client.delete(earlier)
    harness.sweep()

    afresh, _ = render(harness, scenes, **fields)
    assert (painted, moved.outputs[0].sha256) == ([], afresh.outputs[0].sha256)
    assert np.array_equal(clips.decode(whole_stream(moved)), clips.decode(whole_stream(afresh)))
    with av.open(io.BytesIO(whole_stream(moved))) as stream:
        assert [frame.time for frame in stream.decode(video=0)] == pytest.approx([1 + n / 8 for n in range(40)])
        assert stream.streams.audio


@pytest.mark.parametrize(("role", "how"), [("stream", "altered"), ("carry", "missing")])
def test_what_the_bucket_has_spoilt_is_rendered(harness, role, how):
    earlier, _ = render(harness, [FIRST, SEQUEL])
    damage(harness.bucket, harness.keys(earlier, role, 1)[0], how)
    _, painted = render(harness, [FIRST, SEQUEL | {"prompt": "black"}], reuse=earlier)
    assert painted == [1, 2]


def test_nothing_is_taken_from_other_weights_or_from_a_job_that_was_deleted_meanwhile(harness):
    client = harness.site.client
    earlier, _ = render(harness, [THIRD])
    client.submit(scenes=[THIRD], reuse=earlier)
    painter = Painter()
    harness.claim(painter, model=replace(DEMO, card=CARD.model_copy(update={"revision": "newer"}))).run()
    assert painter.painted == [0]

    later = client.submit(scenes=[THIRD], reuse=earlier)
    client.delete(earlier)
    assert harness.finish(later)[1] == [0]


def test_reused_windows_are_counted_across_attempts(harness):
    earlier, _ = render(harness, [FIRST])
    job = harness.site.client.submit(scenes=[FIRST, SEQUEL], reuse=earlier)
    harness.run(most_parts=0)
    done, painted = harness.finish(job)
    assert (painted, done.metrics.reused_windows) == ([2], 2)


def test_another_accounts_job_cannot_be_reused(harness):
    theirs = harness.worker.account("another-studio").submit()
    with pytest.raises(FarmError, check=lambda error: (error.code, error.param) == ("not_found", "reuse")):
        harness.site.client.submit(scenes=FILM, reuse=theirs)


def test_an_estimate_and_a_budget_count_only_what_will_be_rendered(harness):
    client = harness.site.client
    earlier, _ = render(harness)
    harness.worker.do(timings.observe, "demo", "any", work=1, gpu_seconds=1)
    whole = client.estimate(scenes=FILM).gpu_seconds
    changed = [FIRST, SEQUEL | {"prompt": "black"}, SECOND, THIRD]

    assert client.estimate(scenes=changed, reuse=earlier).gpu_seconds == pytest.approx(whole / 5)
    assert client.estimate(scenes=FILM, reuse=earlier).gpu_seconds == pytest.approx(0, abs=0.001)
    assert client.estimate(scenes=FILM, reuse=earlier, guidance_scale=2).gpu_seconds == pytest.approx(whole)
    job = client.submit(scenes=changed, reuse=earlier)
    assert harness.worker.do(timings.expected_seconds, job.id) * 3 == pytest.approx(whole / 5)
    harness.site.sql("DELETE FROM timings RETURNING model")
