"""`farm backup` and `farm restore`, on real servers."""

import io
import random
import zipfile
from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx2
import pytest

from farm import Client, SetupError
from farm.cli.local import archive, backup, postgres, signals
from farm.cli.local.archive import Manifest, SavedObject
from farm.cli.local.identity import Identity
from farm.server.services import Services
from farm.server.settings import Settings
from farm.server.storage import ledger
from tests.support.command import run
from tests.support.fake_worker import FakeWorker


@pytest.fixture(autouse=True)
def keep_pytests_signals(monkeypatch):
    monkeypatch.setattr(signals, "interrupt_on_signals", lambda say: None)


@contextmanager
def services_of(farm):
    env = farm.folder.read_env()
    given = {name.removeprefix("FARM_").lower(): value for name, value in env.items()}
    services = Services.connect(Settings(**{name: given[name] for name in given.keys() & Settings.model_fields}))
    yield services
    services.db.close()
    services.bucket._s3.close()  # or Garage would wait ten seconds for it, when the farm stops


def finished_job(farm, services, content):
    site = SimpleNamespace(db=services.db, settings=services.settings, key=farm.folder.read_env()["FARM_API_KEY"])
    worker = FakeWorker(site)
    job_id = worker.submit()
    services.bucket.upload(worker.finish(), io.BytesIO(content), "video/mp4")
    return job_id


def small_archive():
    """One that verifies, but whose dump is not PostgreSQL's."""
    saved = SavedObject(member="objects/0", key="farm/a", content_type="video/mp4")
    manifest = Manifest(taken_at=datetime.now(UTC), identity=Identity(), objects=[saved])
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as target:
        for name, data in [(archive.DUMP, b"dump" * 100), (saved.member, b"clip" * 100)]:
            with archive.add_member(target, name) as member:
                member.write(data)
        target.writestr(archive.MANIFEST, manifest.model_dump_json())
    return content.getvalue()


def members(content):
    with zipfile.ZipFile(io.BytesIO(content)) as source:
        return {name: source.read(name) for name in (archive.MANIFEST, archive.DUMP, "objects/0")}


@pytest.mark.slow
def test_a_running_farm_is_saved_as_it_was_at_one_moment_and_a_stopped_one_too(farm_up, tmp_path, monkeypatch):
    original = farm_up(tmp_path / "original")
    key = original.folder.read_env()["FARM_API_KEY"]
    video = random.Random(0).randbytes(9 * 2**20)  # Large enough to be uploaded in parts.
    original.client.invite("studio")
    real_dump = postgres.dump
    with services_of(original) as services, monkeypatch.context() as patch:
        finished = finished_job(original, services, video)
        queued = original.client.submit("a red circle moving left")
        lost_upload = original.client.upload(b"picture")
        with services.db.read() as tx:
            services.bucket.delete(tx.one(str, "SELECT key FROM files WHERE id = %(id)s", id=lost_upload))

        def dump_while_the_farm_changes(*arguments):
            original.client.delete(finished)
            original.client.submit("too late")
            ledger.sweep(services.db, services.bucket)
            real_dump(*arguments)

        patch.setattr(backup.postgres, "dump", dump_while_the_farm_changes)
        said = run(None, "backup", tmp_path / "running.zip", "--dir", original.folder.path).stderr
        assert "has lost 1 of the farm's outputs and uploads" in said
    original.stop()

    said = run(None, "restore", tmp_path / "running.zip", "--dir", tmp_path / "copy").stderr
    assert "The invite for studio has ended" in said
    run(None, "backup", tmp_path / "stopped.zip", "--dir", tmp_path / "copy")
    (tmp_path / "empty").mkdir()
    run(None, "restore", tmp_path / "stopped.zip", "--dir", tmp_path / "empty")

    restored = farm_up(tmp_path / "empty")
    with Client(restored.client.url, key) as client:
        assert [(job.id, job.status) for job in client.jobs()] == [(queued.id, "queued"), (finished, "succeeded")]
        download = httpx2.get(client.get(finished).outputs[0].url)
        assert download.content == video
        assert download.headers["Content-Type"] == "video/mp4"
        assert client.invites() == []
    assert {path.name for path in tmp_path.iterdir()} == {"original", "copy", "empty", "running.zip", "stopped.zip"}
    assert [path for path in tmp_path.iterdir() if path.stat().st_mode & 0o077] == []


def test_a_backup_replaces_no_file_and_needs_a_farm(tmp_path):
    folder = tmp_path / "farm"
    assert "There is no farm" in run(None, "backup", tmp_path / "new.zip", "--dir", folder, code=1).stderr
    assert list(tmp_path.iterdir()) == []

    (folder / "postgres").mkdir(parents=True)
    (folder / "farm.json").write_text("{}")
    mine = tmp_path / "mine.zip"
    mine.write_text("mine")
    assert "exists already" in run(None, "backup", mine, "--dir", folder, code=1).stderr
    assert mine.read_text() == "mine"


def test_an_archive_that_is_interrupted_or_overtaken_leaves_nothing_of_its_own(tmp_path):
    path = tmp_path / "farm.zip"
    with pytest.raises(KeyboardInterrupt), archive.create(path):
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []

    with pytest.raises(FileExistsError), archive.create(path):
        path.write_text("made meanwhile")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["made meanwhile"]


def test_a_restore_replaces_no_file(tmp_path):
    path = tmp_path / "farm.zip"
    path.write_bytes(small_archive())
    assert "is not empty" in run(None, "restore", path, "--dir", tmp_path, code=1).stderr
    assert list(tmp_path.iterdir()) == [path]


def test_a_backup_that_is_cut_short_is_refused_and_nothing_is_made(tmp_path):
    path = tmp_path / "farm.zip"
    whole = small_archive()
    for length in (0, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert "damaged, cut short" in run(None, "restore", path, "--dir", tmp_path / "a/b", code=1).stderr
        assert list(tmp_path.iterdir()) == [path]


def test_a_change_to_any_byte_is_found_or_is_harmless():
    whole = small_archive()
    chance = random.Random(0)
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= chance.randrange(1, 256)
        try:
            archive.verify(io.BytesIO(damaged), "farm.zip")
        except SetupError:
            continue
        assert members(damaged) == members(whole)


@pytest.mark.slow
def test_a_restore_that_fails_half_way_leaves_nothing(tmp_path):
    path = tmp_path / "farm.zip"
    path.write_bytes(small_archive())
    assert "pg_restore failed" in run(None, "restore", path, "--dir", tmp_path / "farm", code=1).stderr
    assert list(tmp_path.iterdir()) == [path]
