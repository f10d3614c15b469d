"""A job that filters or redraws a video keeps its cuts, is divided between workers, and reuses an earlier one."""

import io
import zipfile

import diffusers
import httpx2
import numpy as np
import pytest

from farm.models import presets
from farm.server.fleet import workers
from farm.spec.admin import Worker
from tests.support import clips, small_files, tiny
from tests.support.attempts import damage
from tests.support.films import picture
from tests.support.rendered_attempts import Renderer

pytestmark = pytest.mark.slow

SMOOTH = {"model": "smooth", "width": 32, "format": "frames"}


@pytest.fixture
def smoother(harness):
    return Renderer(harness, "smooth", presets.SMOOTH_SOURCE, runner="smooth")


def shot(grey, seconds=1):
    """The painter gives each of its windows this grey."""
    return {"prompt": "red", "seconds": seconds, "seed": 0, "image": small_files.data_url(picture(grey))}


def drawn(harness, *shots):
    job, _ = harness.finish(harness.site.client.submit(scenes=list(shots), format="frames"))
    return job


def upload(frames, fps):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = f"fps={fps}".encode()
        for number, grey in enumerate(frames):
            archive.writestr(f"{number}.png", picture(grey))
    return content.getvalue()


def greys(job):
    return clips.frames_of(job)[:, 0, 0, 0].tolist()


def test_cuts_that_no_picture_shows_pass_down_a_chain_whose_sources_are_deleted(harness, smoother):
    client = harness.site.client
    stages = [
        {"name": "drawn", "scenes": [shot(50, seconds=0.125), shot(90, seconds=0.125), shot(130, seconds=0.125)]},
        {"name": "smoothed", **SMOOTH, "inputs": {"video": "@drawn"}},
    ]
    source, job = client.submit_batch(stages).jobs
    for _ in range(3):
        harness.run()
    client.delete(source)
    once, _ = smoother.finish(job)
    again = client.submit(**SMOOTH, inputs={"video": once})
    download = httpx2.get(once.outputs[0].url).content
    assert greys(once) == [50, 50, 90, 90, 130, 130]
    client.delete(once)
    twice, _ = smoother.finish(again)

    assert twice.request["source_cuts"] == [0.125, 0.25]
    assert greys(twice) == [50] * 4 + [90] * 4 + [130] * 4
    named, _ = smoother.finish(client.submit(**SMOOTH, inputs={"video": download}, source_cuts=[0.25]))
    assert greys(named) == pytest.approx([50, 50, 50, 70, 90, 90, 90, 90, 130, 130, 130, 130], abs=2)


def test_an_upload_s_cuts_are_guessed_at_every_stage(harness, smoother):
    client = harness.site.client
    once, _ = smoother.finish(client.submit(**SMOOTH, inputs={"video": upload([50, 50, 50, 90, 90, 90], fps=8)}))
    twice, _ = smoother.finish(client.submit(**SMOOTH, inputs={"video": once}))
    assert "source_cuts" not in twice.request
    assert greys(twice) == [50] * 12 + [90] * 12


@pytest.mark.parametrize("file_format", ["mp4", "frames"])
def test_only_a_changed_shot_is_smoothed_again_though_the_others_move(harness, smoother, file_format):
    client = harness.site.client
    request = SMOOTH | {"format": file_format}
    earlier, _ = smoother.finish(
        client.submit(**request, inputs={"video": drawn(harness, shot(50), shot(90), shot(130))})
    )
    source = drawn(harness, shot(50), shot(200, seconds=1.5), shot(130))

    changed, rendered = smoother.finish(client.submit(**request, inputs={"video": source}, reuse=earlier))

    afresh, _ = smoother.finish(client.submit(**request, inputs={"video": source}, gpus=1))
    assert (rendered, changed.metrics.reused_windows) == ([1], 2)
    assert changed.outputs[0].sha256 == afresh.outputs[0].sha256


def test_workers_share_an_upload_once_it_is_measured_and_a_stop_loses_no_window(harness, smoother):
    client = harness.site.client
    request = SMOOTH | {"inputs": {"video": upload(range(0, 240, 10), fps=1)}}
    job = client.submit(**request)
    smoother.run()
    second = smoother.claim("one")
    third = smoother.claim("another")
    smoother.run(third)
    smoother.run(second, stop_after=1)

    done, _ = smoother.finish(job)

    assert sorted(smoother.rendered) == list(range(6))
    assert (done.metrics.max_gpus, done.segments) == (2, 6)
    whole, _ = smoother.finish(client.submit(**request, gpus=1))
    assert [attempt.part for attempt in whole.attempts] == [None]
    assert done.outputs[0].sha256 == whole.outputs[0].sha256


def wan_video_to_video():
    return diffusers.WanVideoToVideoPipeline(**tiny.wan_parts(), transformer=tiny.wan().transformer)


def test_idle_workers_share_a_redrawn_shot_and_fade_as_one_worker_does(harness, renderer_of):
    client = harness.site.client
    redrawer = renderer_of(wan_video_to_video, window=9, fps=10)
    request = {"model": "tiny", "prompt": "red", "width": 32, "height": 32, "num_inference_steps": 2, "seed": 1}
    request |= {"quality": "exact", "format": "frames", "inputs": {"video": upload(range(0, 215, 5), fps=10)}}
    alone, _ = redrawer.finish(client.submit(**request))
    for name in ("one", "another"):
        worker = Worker(id=name, state="idle", device="cpu", gpu_memory_mb=0, model=None, notes=[], unfit={})
        harness.worker.do(workers.report, worker, {}, 60)

    job = client.submit(**request)
    redrawer.run()
    damage(harness.bucket, harness.keys(job, "piece", 1)[0], "altered")
    shared, rendered = redrawer.finish(job)

    assert [attempt.part for attempt in alone.attempts] == [None]
    assert rendered == [3, 4, 5, 1, 2]
    assert np.array_equal(clips.frames_of(shared), clips.frames_of(alone))
