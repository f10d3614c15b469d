"""Real attempts at a film's shots: their pictures, the order of the stream, and the soundtrack."""

import io
from contextlib import closing

import av
import httpx2
import numpy as np
import pytest

from farm import FarmError
from farm.server.jobs.renewals import Renewal, renew
from farm.server.jobs.submit import Intake
from farm.server.outbound.policy import Policy, Refused
from farm.spec.request import JobRequest
from tests.support import clips, small_files
from tests.support.attempts import AttemptHarness, Painter, damage
from tests.support.films import picture, segment_urls, whole_stream
from tests.support.harness import Receiver, parse_env
from tests.support.media import write_tone

pytestmark = pytest.mark.slow

SHOTS = [{"prompt": "red", "seconds": 4, "cut": True, "seed": seed} for seed in (40, 80, 120)]
"""Two windows each."""


def loudness(content):
    """Of each quarter of a second."""
    with av.open(io.BytesIO(content)) as container:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    return samples[: len(samples) // 12000 * 12000].reshape(-1, 12000).std(axis=1)


def test_the_stream_plays_in_order_as_far_as_it_is_ready(harness, receiver):
    client = harness.site.client
    job = client.submit(scenes=SHOTS, webhook={"url": receiver.url, "events": ["job.segment"]})
    first = harness.claim(Painter(most_parts=1))
    second = harness.claim(Painter())
    harness.run()
    assert (client.get(job).segments, client.get(job).stream_url) == (0, None)
    first.run()
    assert len(segment_urls(client.get(job))) == client.get(job).segments == 1
    harness.run()
    assert client.get(job).segments == 2
    second.run()

    done = client.get(job)
    assert np.array_equal(clips.decode(whole_stream(done)), clips.frames_of(done))
    events = harness.site.sql("SELECT record FROM deliveries ORDER BY created_at")
    assert [event["record"]["segments"] for event in events] == [1, 2, 3, 4, 5, 6]


def test_the_stream_never_skips_a_window_that_is_being_redone(harness):
    job = harness.site.client.submit(scenes=SHOTS)
    harness.run()
    harness.run()
    damage(harness.bucket, harness.keys(job, "stream", 1)[0], "missing")
    harness.run()
    assert harness.site.client.get(job).segments == 1
    done, painted = harness.finish(job)
    assert (painted, done.segments) == ([1], 6)


def test_an_invited_worker_may_render_shots(api_only, tmp_path):
    invite = api_only.client.request("POST", "/v1/invites", json={"name": "studio"})
    database_url = parse_env(invite["env"])["FARM_DATABASE_URL"]
    with closing(AttemptHarness(api_only, tmp_path, database_url=database_url)) as guest:
        job = api_only.client.submit(scenes=SHOTS[:2])
        first = guest.claim(Painter())
        with guest.services.db.begin() as tx:
            assert renew(tx, [Renewal(first.claim.lease)], lease_seconds=60) == []
        guest.run()
        first.run()
    api_only.http.delete(f"/v1/invites/{invite['id']}")
    assert (api_only.client.get(job).status, api_only.client.get(job).segments) == ("succeeded", 4)


def test_a_scenes_picture_is_any_kind_of_source(harness, tmp_path):
    client = harness.site.client
    earlier = client.submit("red", seed=30, format="frames")
    (tmp_path / "key.png").write_bytes(picture(60))
    with Receiver(lambda request: request.reply(200, picture(120))) as host:
        sources = [earlier, tmp_path / "key.png", small_files.data_url(picture(90)), host.url]
        scenes = [{"prompt": "red", "seconds": 1, "image": source} for source in sources]
        job = client.submit(scenes=scenes, seed=0, format="frames")
        assert earlier.id in job.waiting
        done, _ = harness.finish(job)
    assert clips.frames_of(done)[::8, 0, 0, 0].tolist() == [30, 60, 90, 120]
    assert done.request["scenes"][2]["image"].startswith("file_")


@pytest.mark.parametrize("source", ["file_0", b"text, and no picture"])
def test_a_bad_picture_is_refused_by_its_scene(harness, source):
    with pytest.raises(FarmError, check=lambda error: error.param == "scenes.1.image"):
        harness.site.client.submit(scenes=[SHOTS[0], SHOTS[1] | {"image": source}])


def test_a_scenes_url_is_screened_as_an_inputs_is(harness, receiver):
    allows_nothing_private = Intake(Policy([]), None, None)
    request = JobRequest(scenes=[SHOTS[0] | {"image": receiver.url}])
    with pytest.raises(Refused, check=lambda error: error.param == "scenes.0.image"):
        allows_nothing_private.screen(request, harness.worker.caller)


@pytest.mark.parametrize("tone_seconds", [5, 20])
def test_a_soundtrack_is_cut_or_padded_and_runs_unbroken_under_the_cuts(harness, tmp_path, tone_seconds):
    write_tone(tmp_path / "music.flac", "flac", "flac", seconds=tone_seconds)
    job = harness.site.client.submit(scenes=SHOTS, inputs={"soundtrack": tmp_path / "music.flac"})
    done, _ = harness.finish(job)
    film = httpx2.get(done.outputs[0].url).content
    with av.open(io.BytesIO(film)) as container:
        seconds = [float(stream.duration * stream.time_base) for stream in container.streams]
    assert seconds == pytest.approx([12, 12], abs=0.025)
    wanted = [0.25 / 2**0.5 if quarter < 4 * tone_seconds else 0 for quarter in range(48)]
    assert loudness(film) == pytest.approx(wanted, abs=0.01)
    assert loudness(whole_stream(done)) == pytest.approx(wanted, abs=0.06), "it begins with a packet of priming"
