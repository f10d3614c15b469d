"""The commands that users give about their jobs."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import pytest

from farm import verify_webhook
from farm.cli import CONTENTS
from farm.cli.commands import COMMANDS
from farm.cli.follow import bar
from farm.cli.local.identity import free_port
from farm.server.jobs import batches
from tests.support.command import run, said
from tests.support.harness import Receiver, until
from tests.support.small_files import PNG


@contextmanager
def started(site, *arguments):
    """Start a command as a process of its own, for the tests that signal it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "farm", *arguments], env=site.environment(), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_help_lists_every_command_without_importing_any():
    script = "import sys, farm.cli\ntry: farm.cli.main()\nfinally: print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True)
    assert not {"pydantic", "httpx2", "rich"} & set(done.stderr.split())
    listed = {name for entries in CONTENTS.values() for name in entries if f"\n  {name} " in done.stdout}
    assert listed == {command.name for command in COMMANDS if not command.hidden}


def test_each_kind_of_failure_has_its_exit_code(api_only):
    job = api_only.client.cancel(api_only.client.submit("red"))
    run(api_only, "render", "red", "--width", 64, code=2)
    run(api_only, "render", "red", "--seconds", "nan", code=2)
    assert "is canceled" in run(api_only, "jobs", "watch", job.id, code=3).stderr
    run(api_only, "jobs", "get", "job_0", code=4)
    run(api_only, "jobs", "priority", job.id, 1, code=4)
    run(api_only, "jobs", "list", code=5, FARM_API_KEY="wrong")
    run(api_only, "dashboard", code=6, FARM_URL=f"http://127.0.0.1:{free_port()}")
    assert "must start with http" in run(api_only, "jobs", "list", code=1, FARM_URL="farm:8700").stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["render", "red", "--width", 64], "only 128x128"),
        (["render", "red", "-o", "out.gif"], "End the name"),
        (["render", "red", "-o", "/no/such/out.mp4"], "not a folder"),
        (["render", "red", "--image", "missing.png"], "no file"),
        (["render", "red", "-m", "wan2.2-5b", "--seconds", 9999], "downloads about 34 GB"),
        (["render", "red", "-m", "wan2.2-a14b-4step", "--steps", 8, "--no-wait"], "always takes 4 steps"),
        (["models", "add", "m", "owner/name", "--set", "widht=8"], "Did you mean 'width'?"),
        (["models", "add", "m", "./nowhere"], "model_index.json"),
        (["jobs", "get", "job_0"], "no such job"),
    ],
)
def test_a_mistake_gets_a_message_and_makes_no_job(api_only, arguments, words):
    done = run(api_only, *arguments, code=None)
    assert done.exit_code > 0
    assert words in done.stderr
    assert api_only.sql("SELECT id FROM jobs") == []


def test_a_prompt_stays_text_in_a_table(api_only):
    api_only.client.submit("[bold]red[/] \x1b[2J")
    assert "[bold]red[/]  [2J" in run(api_only, "jobs", "list").stdout


def test_the_options_of_render_become_the_request(api_only, tmp_path):
    picture = tmp_path / "a=b.png"
    picture.write_bytes(PNG)
    options = ["--input", f"image={picture}", "--quality", "fast", "--compute-share", 0.5, "--previews", 2]
    request = said(api_only, "render", "red", *options, "--metadata", "take=2", "--no-wait")["request"]
    assert request["inputs"]["image"].startswith("file_")
    assert request["compute_share"] == 0.5
    assert request["previews"] == 2
    assert request["metadata"] == {"take": 2}
    assert "format:" in run(api_only, "render", "red", "-o", tmp_path / "out.wav", code=2).stderr
    assert "NAME:SCALE" in run(api_only, "render", "red", "--lora", "ink:much", code=2).stderr


def test_a_download_goes_only_where_it_fits(farm, tmp_path):
    job = farm.client.generate("red", num_inference_steps=1).id
    assert said(farm, "jobs", "download", job, "-o", f"{tmp_path}/new/") == [f"{tmp_path}/new/{job}.mp4"]
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    for name in ("clip.png", "pipe"):
        run(farm, "jobs", "download", job, "-o", tmp_path / name, code=2)
    assert pipe.is_fifo()
    assert {path.name for path in tmp_path.iterdir()} == {"new", "pipe"}


def test_a_download_heeds_a_format_that_a_worker_chose_meanwhile(api_only, tmp_path, monkeypatch):
    job = api_only.client.submit("red", model="wan2.2-5b")  # which has no card, and so no default format
    rendered = job.model_copy(update={"status": "succeeded", "request": job.request | {"format": "mp4"}})
    monkeypatch.setattr("farm.cli.jobs.follow", lambda client, job: rendered)
    refusal = run(api_only, "jobs", "download", job.id, "-o", tmp_path / "clip.png", code=2)
    assert "can't hold the format mp4" in refusal.stderr


def test_jobs_and_batches_are_steered(api_only):
    batch = api_only.client.submit_batch([{"prompt": "red"}, {"prompt": "blue"}])
    first, second = (job.id for job in batch.jobs)
    assert said(api_only, "jobs", "priority", first, -5)["request"]["priority"] == -5
    assert "waiting: No worker" in run(api_only, "jobs", "get", second).stdout
    assert "2 queued" in run(api_only, "batches", "get", batch.id).stdout
    assert run(api_only, "batches", "cancel", batch.id).stdout == "2 canceled.\n"
    again = run(api_only, "batches", "retry", batch.id).stdout.strip()
    assert [job["retry_of"] for job in said(api_only, "jobs", "list", "--batch", again)] == [second, first]


def test_a_batch_has_deliveries_of_its_own(api_only, receiver):
    batch = api_only.client.submit_batch([{"prompt": "red"}], webhook={"url": receiver.url})
    api_only.client.cancel_batch(batch)
    with api_only.db.begin() as tx:
        batches.announce_finished(tx)
    assert [delivery["type"] for delivery in said(api_only, "jobs", "deliveries", batch.id)] == ["batch.finished"]


@pytest.mark.slow
def test_ctrl_c_in_render_says_that_the_job_goes_on(api_only):
    with started(api_only, "render", "red") as process:
        waiting = next(line for line in process.stderr if "0%" in line)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        [job] = api_only.client.jobs()
        assert job.status == "queued"
        assert job.waiting in waiting
        assert f"`farm jobs download {job.id}` fetches it" in process.stderr.read()


def test_ctrl_c_in_a_render_of_several_stages_says_how_to_cancel_them_all(api_only):
    with started(api_only, "render", "red", "--smooth", "32") as process:
        next(line for line in process.stderr if "0%" in line)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        [batch] = api_only.client.batches()
        assert f"`farm batches cancel {batch.id}` ends it" in process.stderr.read()


def test_a_log_has_a_line_for_each_stage_and_not_for_each_window(capsys):
    with bar() as show:
        for step in range(100):
            show(step / 100, f"{'decoding' if step % 2 else 'denoising'} {step}/100")
        show(1, "succeeded")
    assert capsys.readouterr().err.splitlines() == ["  0% denoising 0/100", "  1% decoding 1/100", "100% succeeded"]


def test_watching_ends_with_the_jobs(farm):
    job = farm.client.submit("red", seconds=3)
    events = [json.loads(line) for line in run(farm, "jobs", "watch", "--json").stdout.splitlines()]
    assert [event["status"] for event in events if event["id"] == job.id][-1] == "succeeded"


def test_listen_prints_and_forwards_genuine_webhooks_only(farm):
    with Receiver() as mine, started(farm, "webhooks", "listen", "--port", "0", "--forward-to", mine.url) as process:
        url = process.stderr.readline().split()[-1]
        assert httpx2.post(url, json={"type": "job.succeeded"}, trust_env=False).status_code == 401
        job = farm.client.generate("red", num_inference_steps=1, webhook={"url": url})
        assert process.stdout.readline().split()[1:3] == ["job.succeeded", job.id]
        until(lambda: farm.client.deliveries(job)[0].status == "delivered")
        [(headers, body, _)] = mine.posts
    assert verify_webhook(body, headers, said(farm, "webhooks", "secret")["secret"]).job.id == job.id


@pytest.mark.parametrize(("typed", "offered"), [("jobs wa", "watch"), ("render x --model de", "demo")])
def test_tab_completes_commands_and_the_farms_names(api_only, typed, offered):
    words = {"COMP_WORDS": f"farm {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert run(api_only, _FARM_COMPLETE="bash_complete", **words).stdout == f"plain,{offered}\n"
    assert "_FARM_COMPLETE=bash_complete" in run(None, "completion", "bash").stdout
