"""The list of batches, and a batch's outputs as one zip."""

import io
import zipfile

import pytest

from farm import Client
from farm.server.storage.bucket import Bucket
from farm.spec.errors import Conflict, FarmError, NotFound
from tests.support.command import run, said
from tests.support.fake_worker import FakeWorker


def submit(api_only, *names):
    return api_only.client.submit_batch([{"prompt": "red", "name": name} for name in names])


def test_batches_are_listed_newest_first_until_their_last_job_is_deleted(api_only, monkeypatch):
    monkeypatch.setattr("farm.client.client.PAGE", 2)
    oldest, middle, newest = (submit(api_only, "a", "b") for _ in range(3))
    api_only.client.submit("alone")
    api_only.client.delete(oldest.jobs[0])
    for job in middle.jobs:
        api_only.client.delete(job)
    retried = api_only.client.retry_batch(api_only.client.cancel_batch(newest))
    listed = said(api_only, "batches", "list")
    assert [(batch["id"], batch["counts"]) for batch in listed] == [
        (retried.id, {"queued": 2}),
        (newest.id, {"canceled": 2}),
        (oldest.id, {"queued": 1}),
    ]
    assert len(api_only.sql("SELECT FROM batches")) == 3


def test_the_zip_has_each_output_under_a_name_of_its_own(api_only, tmp_path):
    batch = submit(api_only, "shot", "Shot", "shot (2)", "shot", "../up", None, "unfinished")
    with pytest.raises(Conflict):
        api_only.client.download_batch(batch, tmp_path)
    fake_worker = FakeWorker(api_only)
    for _ in range(6):
        fake_worker.finish()
    run(api_only, "batches", "download", batch.id, "-o", tmp_path)
    with zipfile.ZipFile(tmp_path / f"{batch.id}.zip") as archive:
        stems = ["shot", "Shot (2)", "shot (2) (2)", "shot (3)", ".._up", batch.jobs[5].id]
        assert archive.namelist() == [f"{stem}.mp4" for stem in stems]
        assert {archive.read(name) for name in archive.namelist()} == {b"clip"}

    with Client(api_only.url, fake_worker.account("neighbour").key) as neighbour:
        assert list(neighbour.batches()) == []
        with pytest.raises(NotFound):
            neighbour.download_batch(batch, tmp_path)


def test_a_lost_output_breaks_the_download_and_leaves_no_file(api_only, tmp_path):
    batch = submit(api_only, "large", "lost")
    fake_worker = FakeWorker(api_only)
    bucket = Bucket(api_only.settings)
    bucket.upload(fake_worker.finish(), io.BytesIO(bytes(2**20)))
    bucket.delete(fake_worker.finish())
    with Client(api_only.url, api_only.key, retry_seconds=0) as client, pytest.raises(FarmError):
        client.download_batch(batch, tmp_path)
    assert list(tmp_path.iterdir()) == []
