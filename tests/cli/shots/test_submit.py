"""`farm submit`: all or nothing, and a second run renders only what is missing."""

import hashlib
import json

import pytest

from farm.server.jobs import removal, transitions
from farm.spec.job import Metrics
from tests.support import clips
from tests.support.command import run, said
from tests.support.fake_worker import FACTS, FakeWorker
from tests.support.small_files import PNG


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, *rows):
    path.write_text("\n".join(rows))
    return path


def submitted_jobs(site, shots, *options):
    return [result["job"] for result in said(site, "submit", shots, *options)]


def count_jobs(site):
    return site.sql("SELECT count(*) FROM jobs")[0]["count"]


def finish_all(site):
    """Give each queued job an output that passes its checksum."""
    worker = FakeWorker(site)
    facts = FACTS | {"sha256": hashlib.sha256(b"clip").hexdigest()}
    while lease := worker.claim():
        output = worker.upload(lease, "output", facts=facts)
        worker.do(transitions.succeed, lease, [output], Metrics())


def delete(site, job_id):
    site.client.delete(job_id)


def expire(site, job_id):
    with site.db.begin() as tx:
        tx.run("UPDATE jobs SET expires_at = now() WHERE id = %(id)s", id=job_id)
        removal.delete_expired(tx)


def test_a_second_run_renders_only_what_is_missing_or_changed(farm, tmp_path):
    header = "name,prompt,seed"
    shots = write(tmp_path / "shots.csv", header, "../up,a red circle moving left,1", "b,a blue square moving up,1")
    out = tmp_path / "deep/renders"

    def assert_run(statuses, new_jobs):
        before = count_jobs(farm)
        assert [result["status"] for result in said(farm, "submit", shots, "--wait", "-o", out)] == statuses
        assert count_jobs(farm) - before == new_jobs

    def meaning(name):
        return clips.meaning(clips.decode((out / name).read_bytes()))

    assert_run(["succeeded", "succeeded"], new_jobs=2)
    assert sorted(path.relative_to(out).name for path in tmp_path.rglob("*.mp4")) == ["__up.mp4", "b.mp4"]
    assert meaning("__up.mp4") == ("red", "left")
    assert meaning("b.mp4") == ("blue", "up")
    assert_run(["present", "present"], new_jobs=0)

    (out / "b.mp4").unlink()
    assert_run(["present", "succeeded"], new_jobs=0)
    assert meaning("b.mp4") == ("blue", "up")

    # As if a run had died between saving its files and logging them.
    log = out / ".farm-shots.jsonl"
    write(log, *log.read_text().splitlines()[:3])
    assert_run(["succeeded", "succeeded"], new_jobs=0)

    (out / "__up.mp4").write_text("graded by hand")
    write(shots, header, "b,a green square moving down,1", "../up,a white circle moving left,1")
    assert_run(["succeeded", "present"], new_jobs=1)
    assert meaning("b.mp4") == ("green", "down")
    assert (out / "__up.mp4").read_text() == "graded by hand"


def test_a_run_takes_up_the_jobs_of_the_last_and_retries_those_that_ended_badly(api_only, tmp_path):
    shots = write(tmp_path / "shots.csv", "prompt", "red", "red", "blue")
    first = submitted_jobs(api_only, shots)
    assert len(set(first)) == 3
    assert submitted_jobs(api_only, shots) == first

    latest = first
    for _ in range(2):
        canceled = api_only.client.cancel(latest[1])
        latest = submitted_jobs(api_only, shots)
        assert latest[::2] == first[::2]
        assert api_only.client.get(latest[1]).retry_of == canceled.id
    assert len(api_only.sql("SELECT id FROM jobs WHERE status = 'queued'")) == 3
    assert not set(submitted_jobs(api_only, shots, "--fresh")) & set(latest)


@pytest.mark.parametrize(("remove", "index"), [(delete, 0), (delete, 1), (delete, 2), (expire, 0)])
def test_when_one_job_is_gone_the_others_are_fetched_and_only_it_is_rendered_again(api_only, tmp_path, remove, index):
    shots = write(tmp_path / "shots.csv", "prompt,seed", "red,", "red,5", "red,")
    first = submitted_jobs(api_only, shots)
    finish_all(api_only)
    remove(api_only, first[index])

    second = submitted_jobs(api_only, shots)
    assert [position for position in range(3) if second[position] != first[position]] == [index]
    assert api_only.client.get(second[1]).request["seed"] == 5

    finish_all(api_only)
    assert submitted_jobs(api_only, shots, "-o", "out") == second
    assert len(list(tmp_path.glob("out/*.mp4"))) == count_jobs(api_only) == 3


def test_a_replacement_is_kept_when_more_jobs_are_deleted_later(api_only, tmp_path):
    (tmp_path / "start.png").write_bytes(PNG)
    shots = write(tmp_path / "shots.csv", "prompt,image", "red,start.png", "green,start.png", "blue,start.png")
    jobs = submitted_jobs(api_only, shots)
    for index in (1, 0, 1):
        before = jobs
        api_only.client.delete(before[index])
        jobs = submitted_jobs(api_only, shots)
        assert [position for position in range(3) if jobs[position] != before[position]] == [index]
    assert len({api_only.client.get(job).request["inputs"]["image"] for job in jobs}) == 1


def test_a_retry_is_kept_when_the_job_that_it_came_from_is_deleted(api_only, tmp_path):
    shots = write(tmp_path / "shots.csv", "prompt", "red", "blue")
    canceled = api_only.client.cancel(submitted_jobs(api_only, shots)[0])
    retried = submitted_jobs(api_only, shots)
    api_only.client.delete(canceled)
    assert submitted_jobs(api_only, shots) == retried


def test_a_row_that_the_farm_refuses_is_named_and_nothing_is_submitted(api_only, tmp_path):
    shots = write(tmp_path / "shots.csv", "My shots", "prompt;width", "red;128", "", "blue;64")
    assert "shots.csv, row 5: width: demo can't draw" in run(api_only, "submit", shots, "-o", "out", code=2).stderr
    assert count_jobs(api_only) == 0


def test_a_failed_shot_sets_the_exit_code_and_the_others_are_saved(farm, tmp_path):
    (tmp_path / "broken.png").write_bytes(b"\x89PNG\r\n\x1a\n and no more")  # only a worker sees that it is damaged
    shots = write(tmp_path / "shots.csv", "name,prompt,image,n,steps", "bad,red,broken.png,,1", "good,red,,2,1")
    bad, good = said(farm, "submit", shots, "-o", "out", code=3)
    assert bad["status"] == "failed"
    assert bad["error"]
    assert good["files"] == ["out/good-0.mp4", "out/good-1.mp4"]


def test_a_dry_run_needs_no_farm_and_its_output_is_a_shot_list(tmp_path):
    printed = run(None, "submit", "-", "--dry-run", "-m", "demo", input="Prompt;Seconds\nred;1,5\n").stdout
    assert json.loads(printed) == {"model": "demo", "prompt": "red", "seconds": 1.5}
    assert run(None, "submit", "-", "--dry-run", input=printed).stdout == printed
