"""`farm submit`: all or nothing, and a second run renders only what is missing."""

import json

import pytest

from tests.support import clips
from tests.support.command import run, said


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, *rows):
    path.write_text("\n".join(rows))
    return path


def test_a_second_run_renders_only_what_is_missing_or_changed(farm, tmp_path):
    rows = ["name,prompt,seed", "../up,a red circle moving left,1", "b,a blue square moving up,1"]
    shots, out = write(tmp_path / "shots.csv", *rows), tmp_path / "deep/renders"

    def again():
        before = farm.sql("SELECT count(*) FROM jobs")[0]["count"]
        statuses = [result["status"] for result in said(farm, "submit", shots, "--wait", "-o", out)]
        return statuses, farm.sql("SELECT count(*) FROM jobs")[0]["count"] - before

    def meaning(name):
        return clips.meaning(clips.decode((out / name).read_bytes()))

    assert again() == (["succeeded", "succeeded"], 2)
    assert sorted(path.relative_to(out).name for path in tmp_path.rglob("*.mp4")) == ["__up.mp4", "b.mp4"]
    assert (meaning("__up.mp4"), meaning("b.mp4")) == (("red", "left"), ("blue", "up"))
    assert again() == (["present", "present"], 0)

    (out / "b.mp4").unlink()
    assert (again(), meaning("b.mp4")) == ((["present", "succeeded"], 0), ("blue", "up"))

    log = out / ".farm-shots.jsonl"
    write(log, *log.read_text().splitlines()[:3])  # as if a run had died between saving its files and logging them
    assert again() == (["succeeded", "succeeded"], 0)

    (out / "__up.mp4").write_text("graded by hand")
    write(shots, rows[0], "b,a green square moving down,1", "../up,a white circle moving left,1")
    assert (again(), meaning("b.mp4")) == ((["succeeded", "present"], 1), ("green", "down"))
    assert (out / "__up.mp4").read_text() == "graded by hand"


def test_a_run_takes_up_the_jobs_of_the_last_and_retries_those_that_ended_badly(api_only, tmp_path):
    shots = write(tmp_path / "shots.csv", "prompt", "red", "red", "blue")

    def jobs(*options):
        return [result["job"] for result in said(api_only, "submit", shots, *options)]

    first = jobs()
    assert (len(set(first)), jobs()) == (3, first)
    for _ in range(2):
        api_only.client.cancel(lost := jobs()[1])
        now = jobs()
        assert (now[::2], api_only.client.get(now[1]).retry_of) == (first[::2], lost)
    assert len(api_only.sql("SELECT id FROM jobs WHERE status = 'queued'")) == 3
    assert not set(jobs("--fresh")) & set(now)


def test_a_row_that_the_farm_refuses_is_named_and_nothing_is_submitted(api_only, tmp_path):
    shots = write(tmp_path / "shots.csv", "My shots", "prompt;width", "red;128", "", "blue;64")
    assert "shots.csv, row 5: width: demo can't draw" in run(api_only, "submit", shots, "-o", "out", code=2).stderr
    assert api_only.sql("SELECT id FROM jobs") == []


def test_a_failed_shot_sets_the_exit_code_and_the_others_are_saved(farm, tmp_path):
    (tmp_path / "broken.png").write_text("not a picture")
    shots = write(tmp_path / "shots.csv", "name,prompt,image,n,steps", "bad,red,broken.png,,1", "good,red,,2,1")
    bad, good = said(farm, "submit", shots, "-o", "out", code=3)
    assert (bad["status"], bool(bad["error"]), good["files"]) == ("failed", True, ["out/good-0.mp4", "out/good-1.mp4"])


def test_a_dry_run_needs_no_farm_and_its_output_is_a_shot_list(tmp_path):
    printed = run(None, "submit", "-", "--dry-run", "-m", "demo", input="Prompt;Seconds\nred;1,5\n").stdout
    assert json.loads(printed) == {"model": "demo", "prompt": "red", "seconds": 1.5}
    assert run(None, "submit", "-", "--dry-run", input=printed).stdout == printed
