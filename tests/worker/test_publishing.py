"""Sound, latents and previews, from the engine's files to the job."""

import io
import threading
import wave
from queue import SimpleQueue
from unittest.mock import Mock

import httpx2
import numpy as np
import pytest
from PIL import Image

from farm.models import presets
from farm.server.jobs import transitions
from farm.server.queue.claim import Claim
from farm.server.services import Services
from farm.spec.plan import make_plan
from farm.spec.request import JobRequest
from farm_worker.media.outputs import Encoder
from farm_worker.protocol import Workspace
from farm_worker.supervisor.attempt.attempt import Attempt
from farm_worker.supervisor.attempt.previews import Previews
from tests.support.fake_worker import FakeWorker
from tests.support.harness import until


@pytest.mark.parametrize("made", [3000, 5000])
def test_a_wav_has_exactly_the_length_asked_for(tmp_path, made):
    request, workspace = JobRequest(prompt="a", seconds=0.5, format="wav"), Workspace(tmp_path)
    encoder = Encoder(request, make_plan(request, presets.demo_card().model_copy(update={"motion": None})), workspace)
    np.savez(workspace.sound(0), samples=np.full((2, made), [[0.5], [-3]], np.float32), rate=8000)
    encoder.encode(0)
    path, facts, _ = encoder.assemble(0)
    with wave.open(str(path)) as wav:
        samples = np.frombuffer(wav.readframes(9000), np.int16).reshape(-1, 2)
    assert (facts.sample_rate, facts.seconds, facts.width, facts.content_type) == (8000, 0.5, None, "audio/wav")
    assert (len(samples), list(samples[0]), samples[3500].any()) == (4000, [16384, -32768], made > 3500)
    assert list(tmp_path.iterdir()) == [path]


def test_a_stalled_store_holds_up_nothing_and_then_gets_only_the_newest_preview(api_only, tmp_path, monkeypatch):
    fake_worker, services, workspace = FakeWorker(api_only), Services.connect(api_only.settings), Workspace(tmp_path)
    job, stalled, flowing, keys = fake_worker.submit(), threading.Event(), threading.Event(), []

    def upload(key, *rest):
        stalled.set()
        flowing.wait()
        keys.append(key.rpartition("/")[2])
        fake_worker.bucket.upload(key, *rest)

    monkeypatch.setattr(services.bucket, "upload", upload)
    previews = Previews(services, fake_worker.claim(), workspace)
    for number in range(4):
        np.save(workspace.preview(number), np.full((16, 24, 3), 50 * number, np.uint8))
        previews.offer(number)
        stalled.wait()
    flowing.set()
    until(lambda: not any(tmp_path.iterdir()))
    previews.close()
    shown = Image.open(io.BytesIO(httpx2.get(api_only.client.get(job).preview_url, trust_env=False).content))
    assert (shown.format, shown.size, shown.getpixel((0, 0))) == ("JPEG", (24, 16), (150, 150, 150))
    assert (keys, len(api_only.sql("SELECT FROM artifacts"))) == (["preview-0.jpg", "preview-3.jpg"], 1)
    assert api_only.sql("SELECT FROM objects WHERE job_id = %(job)s AND sweep_at > now()", job=job) == [{}]


def test_an_attempt_closes_even_if_its_ending_cant_be_written(api_only, tmp_path, monkeypatch):
    (fake_worker := FakeWorker(api_only)).submit(), fake_worker.claim()
    claim, closed = Claim.of(api_only.sql("SELECT * FROM jobs")[0] | {"request": {"unknown": 1}}), SimpleQueue()
    monkeypatch.setattr(transitions, "fail", lambda tx, *_: tx.run("SELECT %(cause)s", cause="\0"))
    Attempt(Services.connect(api_only.settings), claim, Mock(), Mock(), tmp_path).start(closed.put)
    assert closed.get(timeout=30).ended.how == "failed"
