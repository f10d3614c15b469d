"""An attempt from the engine's files to the job: what it stores, and how it ends when a service fails it."""

import hashlib
import io
import threading
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue

import httpx2
import numpy as np
import pytest
from PIL import Image

from farm.server.jobs import transitions
from farm.server.storage.bucket import carry_on
from farm.spec.plan import make_plan
from farm.spec.request import JobRequest
from farm_worker.media.outputs import Encoder
from farm_worker.supervisor.attempt import previews
from farm_worker.supervisor.attempt.transfers import Transfers
from farm_worker.workspace import Workspace
from tests.support.attempts import CARD, AttemptHarness, Painter, damage
from tests.support.harness import until
from tests.support.relay import Relay


@pytest.mark.parametrize("made", [3000, 5000])
def test_a_wav_has_exactly_the_length_asked_for(tmp_path, made):
    request = JobRequest(prompt="a", seconds=0.5, format="wav")
    workspace = Workspace(tmp_path)
    encoder = Encoder(request, make_plan(request, CARD.model_copy(update={"motion": None})), workspace)
    np.savez(workspace.sound(0), samples=np.full((2, made), [[0.5], [-3]], np.float32), rate=8000)

    encoder.encode(0)
    path, media, _ = encoder.assemble(0)

    with wave.open(str(path)) as wav:
        samples = np.frombuffer(wav.readframes(9000), np.int16).reshape(-1, 2)
    assert (media.sample_rate, media.seconds, media.width, media.content_type) == (8000, 0.5, None, "audio/wav")
    assert len(samples) == 4000
    assert list(samples[0]) == [16384, -32768]
    assert samples[3500].any() == (made > 3500)
    assert list(tmp_path.iterdir()) == [path]


def test_every_object_has_its_size_and_hash_recorded(harness):
    job = harness.site.client.submit("red", seconds=4, format="frames")
    harness.run(most_parts=1, journal_chunks=1)
    harness.finish(job)
    rows = harness.site.sql("SELECT * FROM objects WHERE job_id = %(id)s", id=job.id)
    kinds = {row["key"].split("/")[-2] for row in rows}
    assert kinds == {"journals", "streams", "pieces", "carrys", "outputs", "posters"}
    for row in rows:
        content = b"".join(harness.bucket.read(row["key"])[1])
        assert (row["bytes"], row["content_sha256"]) == (len(content), hashlib.sha256(content).hexdigest())


def test_an_attempt_whose_number_repeats_overwrites_nothing(harness, tmp_path):
    """Numbers repeat after an older dump of the database is restored."""
    harness.worker.submit()
    lease = harness.worker.claim()
    path = tmp_path / "part-0.ts"
    path.write_bytes(b"a window")
    keys = {Transfers(harness.services, lease, carry_on).upload(path, "stream", 0, {}).key for _ in range(2)}
    assert len(keys) == 2


@pytest.mark.parametrize("ending", ["postponed", "stopped"])
def test_an_attempt_that_is_given_up_does_not_wait_for_a_silent_bucket(api_only, tmp_path, monkeypatch, ending):
    monkeypatch.setattr("farm.server.storage.deadlines.PATIENCE_SECONDS", 600)
    job = api_only.client.submit("red")
    with (
        ThreadPoolExecutor() as pool,
        Relay(api_only.settings.s3_endpoint) as relay,
        closing(AttemptHarness(api_only, tmp_path, s3_endpoint=relay.url)) as harness,
    ):
        relay.silence()
        attempt = harness.claim(Painter())
        running = pool.submit(attempt.run)
        relay.holding.wait()
        if ending == "postponed":
            attempt.postpone("This worker can't reach the bucket.")
        else:
            attempt.lose()
        assert running.result(timeout=60).how == ending
    if ending == "postponed":
        (recorded,) = api_only.client.get(job).attempts
        assert (recorded.outcome, recorded.cause) == ("released", "This worker can't reach the bucket.")


def test_damage_that_shows_at_assembly_costs_the_job_nothing(harness):
    job = harness.site.client.submit("red", seconds=4)
    harness.run(most_parts=1)
    damage(harness.bucket, harness.keys(job, "stream")[0], "altered")
    done, _ = harness.finish(job)
    assert [attempt.outcome for attempt in done.attempts] == ["released", "released", "succeeded"]
    assert "damaged" in done.attempts[1].cause


def test_a_stalled_store_gets_only_the_newest_preview(harness, tmp_path, monkeypatch):
    site = harness.site
    job = harness.worker.submit()
    workspace = Workspace(tmp_path)
    stalled = threading.Event()
    flowing = threading.Event()
    uploaded = []

    def upload(key, *rest):
        stalled.set()
        flowing.wait()
        uploaded.append(key.rpartition("/")[2])
        harness.bucket.upload(key, *rest)

    monkeypatch.setattr(harness.services.bucket, "upload", upload)
    transfers = Transfers(harness.services, harness.worker.claim(), carry_on)
    numbers = SimpleQueue()
    threading.Thread(target=previews.show_newest, args=(transfers, workspace, numbers), daemon=True).start()
    for number in range(4):
        np.save(workspace.preview(number), np.full((16, 24, 3), 50 * number, np.uint8))
        numbers.put(number)
        stalled.wait()
    flowing.set()
    until(lambda: not any(tmp_path.iterdir()))
    numbers.put(None)

    shown = Image.open(io.BytesIO(httpx2.get(site.client.get(job).preview_url, trust_env=False).content))
    assert (shown.format, shown.size, shown.getpixel((0, 0))) == ("JPEG", (24, 16), (150, 150, 150))
    assert uploaded == ["preview-0.jpg", "preview-3.jpg"]
    assert len(site.sql("SELECT FROM artifacts")) == 1
    lingering = site.sql("SELECT FROM objects WHERE job_id = %(job)s AND sweep_at > now()", job=job)
    assert len(lingering) == 1


def test_an_attempt_ends_even_if_its_ending_cant_be_written(harness, monkeypatch):
    harness.worker.submit()
    attempt = harness.claim(Painter())
    attempt.claim = replace(attempt.claim, request={"unknown": 1})
    monkeypatch.setattr(transitions, "fail", lambda tx, *_: tx.run("SELECT %(cause)s", cause="\0"))
    assert attempt.run().how == "failed"
