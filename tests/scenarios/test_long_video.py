"""Long video through the whole farm: scenes, the stream, inputs, and going on after an interruption."""

import base64
import io
import threading
from itertools import pairwise

import httpx2
import numpy as np
import pytest
from PIL import Image

from farm.models.presets import DEMO_FOLDER
from farm.server.storage.bucket import Bucket
from tests.support import clips
from tests.support.attempts import damage
from tests.support.harness import Receiver, until
from tests.support.small_files import MP4_HEAD
from tests.support.streams import segment_keys, segments_of

QUICK = {"num_inference_steps": 6, "seed": 2}
ROUGH = {"num_inference_steps": 2, "seed": 2}
"""For a video that is compared with another, whatever it shows."""
CALLS_IN_A_ROUGH_WINDOW = 4
SCENES = [("red", "circle", "left"), ("red", "circle", "up"), ("blue", "square", "right")]


def test_a_minute_in_three_scenes_is_watchable_while_it_renders(farm, receiver):
    scenes = [{"prompt": f"a {colour} {shape} moving {way}", "seconds": 20} for colour, shape, way in SCENES]
    webhook = {"url": receiver.url, "events": ["job.segment", "job.progress", "job.succeeded"]}
    updates = []
    early = None
    for job in farm.client.stream(farm.client.submit(scenes=scenes, seed=2, hold_colour=True, webhook=webhook)):
        updates.append(job.progress)
        if job.stream_url and early is None:
            stream_url = job.stream_url
            early, early_segments = segments_of(stream_url)
            assert "#EXT-X-ENDLIST" not in early
            assert clips.meaning(clips.decode(httpx2.get(early_segments[0]).content)) == ("red", "left")

    frames = clips.frames_of(job)
    assert (len(frames), job.outputs[0].seconds, job.segments) == (480, 60, 30)
    for index, (colour, _, way) in enumerate(SCENES):
        seconds = frames[160 * index : 160 * (index + 1)].reshape(20, 8, 128, 128, 3)
        assert {clips.meaning(second) for second in seconds[1:]} == {(colour, way)}
        colours = np.array([clips.shape_colour(second) for second in seconds[2:]])
        assert np.ptp(colours, axis=0).max() <= 12
    assert np.ptp(np.median(frames, (1, 2, 3))) <= 4, "the background should keep its exposure"
    moves = np.linalg.norm(np.diff(clips.positions(frames), axis=0), axis=1)
    assert moves.min() > 2 and moves.max() < 6.5, "a repeated frame moves 0 px, and a missing one 8"

    playlist, segments = segments_of(stream_url)
    assert playlist.startswith(early) and playlist.endswith("#EXT-X-ENDLIST\n")
    streamed = np.concatenate([clips.decode(httpx2.get(url).content) for url in segments])
    assert np.array_equal(streamed, frames), "the MP4 should be the stream's own packets"
    assert httpx2.get(stream_url[:-1] + "x").status_code == 403

    etas = [update.eta_seconds for update in updates if update.eta_seconds is not None and update.stage != "queued"]
    assert all(a.fraction <= b.fraction and a.step <= b.step for a, b in pairwise(updates))
    assert etas == sorted(etas, reverse=True)
    assert len(etas) > 20
    assert updates[-1].step == 30 * 12
    until(lambda: receiver.events()[-1]["type"] == "job.succeeded")
    assert [e["data"]["segments"] for e in receiver.events() if e["type"] == "job.segment"] == list(range(1, 31))


def test_a_job_extends_an_earlier_job_an_upload_or_a_url(farm, tmp_path):
    first = farm.client.generate("a yellow square moving right", **QUICK)
    path = farm.client.download(first, tmp_path / "first.mp4")

    def serve(request):
        return request.reply(302, Location="/clip") if request.path == "/" else request.reply(200, path.read_bytes())

    with Receiver(serve) as host:
        more = {"prompt": "a yellow square moving right", "seconds": 1, **QUICK}
        jobs = farm.client.generate_batch([more | {"inputs": {"video": source}} for source in (first, path, host.url)])
    for job in jobs:
        both = np.concatenate([clips.frames_of(first), clips.frames_of(job)])
        assert (len(both), clips.meaning(both)) == (17 + 8, ("yellow", "right"))
        assert 2.5 < np.diff(clips.positions(both)[16:18, 0])[0] < 5.5


def test_a_job_starts_from_a_picture_and_bad_inputs_fail_without_harming_the_engine(farm):
    picture = Image.new("RGB", (512, 256), (26, 26, 26))
    picture.paste(clips.COLOURS["green"], (280, 40, 350, 110))
    png = io.BytesIO()
    picture.save(png, "png")
    engine = farm.engine("worker").pid

    def start_from(content, name="image"):
        source = f"data:image/png;base64,{base64.b64encode(content).decode()}"
        return farm.client.wait(farm.client.submit("a green square moving down", inputs={name: source}, **QUICK))

    job = start_from(png.getvalue())
    frames = clips.frames_of(job)
    assert clips.meaning(frames) == ("green", "down")
    assert job.request["inputs"]["image"].startswith("file_")
    assert np.abs(clips.positions(frames)[0] % 128 - (93, 37)).max() < 2
    bad_inputs = [("image", png.getvalue()[:200]), ("video", MP4_HEAD + b"#EXTM3U\n#EXTINF:1,\na.ts\n")]
    for name, content in bad_inputs * 2:
        bad = start_from(content, name)
        assert bad.error.code == "invalid_request"
        assert f"inputs.{name}" in bad.error.message
        assert len(bad.attempts) == 1
    assert farm.engine("worker").pid == engine
    assert farm.worker("worker")["state"] != "failing"


@pytest.fixture(scope="module")
def sequel(farm):
    """A request that extends a clip, and the hashes of its first two outputs when nothing disturbs it."""
    source = farm.client.generate("a red circle moving left", **QUICK)
    request = {"prompt": "a red circle moving left", "seconds": 10, "inputs": {"video": source}}
    request |= {"quality": "exact", "format": "frames", **ROUGH}
    return request, [output.sha256 for output in farm.client.generate(**request, n=2).outputs]


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_video_that_began_from_an_input_goes_on_from_its_windows(farm, sequel, outputs):
    request, undisturbed = sequel
    job = farm.client.submit(**request, n=outputs)
    until(lambda: farm.client.get(job).segments)
    kept = farm.client.cancel(job).segments
    done = farm.client.wait(farm.client.retry(job))
    assert done.error is None
    assert done.metrics.computed_calls == (5 * outputs - kept) * CALLS_IN_A_ROUGH_WINDOW
    assert [output.sha256 for output in done.outputs] == undisturbed[:outputs]


def test_a_retry_mends_a_window_that_was_cut_short(farm):
    request = {"prompt": "a red circle moving left", "seconds": 12, "quality": "exact", **ROUGH}
    job = farm.client.submit(**request)
    until(lambda: farm.client.get(job).segments >= 2)
    farm.client.cancel(job)
    damage(Bucket(farm.settings), segment_keys(farm, job)[1], "cut short")
    done = farm.client.wait(farm.client.retry(job))
    assert done.metrics.computed_calls == 5 * CALLS_IN_A_ROUGH_WINDOW, "only the first window should be kept"
    assert len(clips.frames_of(done)) == done.outputs[0].num_frames == 96
    assert done.outputs[0].sha256 == farm.client.generate(**request).outputs[0].sha256


def test_windows_are_not_kept_when_the_model_changes_under_a_job(farm):
    farm.add_model("changing", DEMO_FOLDER)
    job = farm.client.submit("a red circle moving left", model="changing", seconds=12, **ROUGH)
    until(lambda: farm.client.get(job).segments)
    farm.client.cancel(job)
    farm.add_model("changing", DEMO_FOLDER, fps=4)
    done = farm.client.wait(farm.client.retry(job))
    assert done.segments == 3
    assert done.metrics.computed_calls == 3 * CALLS_IN_A_ROUGH_WINDOW
    assert len(clips.frames_of(done)) == 96


def test_cancelling_a_job_whose_input_hangs_frees_the_worker(farm):
    farm.add_model("another", DEMO_FOLDER)
    release = threading.Event()
    with Receiver(lambda request: not release.wait(200)) as host:
        stuck = farm.client.submit("red", num_frames=30, inputs={"image": host.url})
        until(lambda: farm.client.get(stuck).status == "running")
        farm.client.cancel(stuck)
        assert farm.client.wait(farm.client.submit("red", model="another", **QUICK), 60).status == "succeeded"
        release.set()
