"""Both clients, against a real API and through a gateway that loses answers."""

import asyncio
import inspect
import pickle
import subprocess
import sys

import httpx2
import pytest

import farm as package
from farm import AsyncClient, Client, InvalidRequest, JobFailed, NotFound, SetupError, Unauthorized, Unavailable
from farm.client import client as calls
from tests.support import clips
from tests.support.fake_worker import FakeWorker
from tests.support.harness import Receiver, until
from tests.support.small_files import PNG

PROMPT = "a red circle moving left"


def losing_the_first_answer(api_only):
    def answer(handler):
        headers = {name: value for name, value in handler.headers.items() if name != "Host"}
        reply = httpx2.post(api_only.url + handler.path, content=handler.body, headers=headers, trust_env=False)
        if len(gateway.posts) == 1:
            return True  # The connection closes with no reply.
        return handler.reply(reply.status_code, reply.content)

    gateway = Receiver(answer)
    return gateway


def test_the_two_clients_have_the_same_calls():
    def calls_of(kind):
        methods = inspect.getmembers(kind, inspect.isfunction)
        return {name: inspect.signature(method) for name, method in methods if not name.startswith("_")}

    assert calls_of(Client) == calls_of(AsyncClient)


def test_the_client_and_the_command_import_no_server_package():
    script = "import sys, farm.cli.commands; print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split())
    heavy = {"torch", "numpy", "flask", "celery", "psycopg", "sqlalchemy", "boto3", "redis", "rich", "structlog"}
    assert "farm.client" in loaded
    assert loaded & heavy == set()


def test_a_submission_whose_answer_is_lost_is_repeated_and_makes_one_job(api_only, connect):
    with losing_the_first_answer(api_only) as gateway:
        job = connect(gateway.url, api_only.key).submit(PROMPT)
    assert len(gateway.posts) == 2
    assert api_only.sql("SELECT id FROM jobs") == [{"id": job.id}]


def test_a_call_that_would_act_twice_is_not_repeated(api_only, connect):
    with losing_the_first_answer(api_only) as gateway, pytest.raises(Unavailable, match="took effect"):
        connect(gateway.url, api_only.key).create_key("lost-answer")
    assert len(gateway.posts) == 1


def test_a_local_file_is_uploaded_once_and_text_is_never_taken_for_a_path(api_only, connect, tmp_path):
    client = connect(api_only.url, api_only.key)
    picture = tmp_path / "cat.png"
    picture.write_bytes(PNG)
    request = {"prompt": PROMPT, "inputs": {"image": picture}}
    first, second = client.submit_batch([request, request]).jobs
    assert first.request["inputs"] == second.request["inputs"]
    assert request["inputs"] == {"image": picture}
    assert client.submit(**request, idempotency_key="k").id == client.submit(**request, idempotency_key="k").id
    with pytest.raises(InvalidRequest, match=r"pathlib\.Path"):
        client.submit(PROMPT, inputs={"image": str(picture)})


def test_errors_are_typed_and_lists_go_on_over_pages(api_only, connect, monkeypatch):
    client = connect(api_only.url, api_only.key)
    with pytest.raises(InvalidRequest, match="Did you mean 'seed'") as refused:
        client.submit(PROMPT, sead=1)
    assert refused.value.status == 422
    assert refused.value.param == "sead"
    with pytest.raises(Unauthorized):
        connect(api_only.url, "wrong").models()

    ids = [job.id for job in client.submit_batch([{"prompt": PROMPT}] * 5).jobs]
    with pytest.raises(NotFound):
        client.get(f"{ids[0]}?x=1")
    monkeypatch.setattr(calls, "PAGE", 2)
    assert [job.id for job in client.jobs()] == ids[::-1]
    assert [job.id for job in client.jobs(after=ids[4], limit=3)] == ids[3:0:-1]
    with pytest.raises(TimeoutError):
        client.wait(ids[0], timeout=0)
    with pytest.raises(JobFailed) as failed:
        client.download(client.cancel(ids[0]), "never.mp4")
    assert pickle.loads(pickle.dumps(failed.value)).job.status == failed.value.code == "canceled"
    for job in client.jobs():
        client.delete(client.cancel(job))
    assert list(client.jobs()) == []


def test_a_download_that_fails_its_checksum_leaves_the_old_file(api_only, connect, tmp_path):
    fake_worker = FakeWorker(api_only)
    job_id = fake_worker.submit()
    target = tmp_path / "out.mp4"
    fake_worker.finish()  # its checksum is not that of its bytes
    target.write_text("old")
    with pytest.raises(Unavailable, match="checksum"):
        connect(api_only.url, api_only.key, retry_seconds=0).download(job_id, target)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.mp4", "old")]


def test_a_stream_that_is_cut_reconnects(api_only, connect):
    queued = api_only.client.submit(PROMPT)
    states = [queued, None, api_only.client.cancel(queued)]

    def answer(handler):
        if (job := states.pop(0)) is None:
            return handler.reply(502)
        event = f": alive\n\ndata: {job.model_dump_json()}\n\n".encode()
        return handler.reply(200, event, Content_Type="text/event-stream", Content_Length=len(event) + 9)

    with Receiver(answer) as gateway:
        assert [job.status for job in connect(gateway.url, api_only.key).stream(queued)] == ["queued", "canceled"]


def test_async_renders_run_side_by_side_and_the_blocking_client_works_inside_a_loop(farm, tmp_path):
    async def render(client, colour):
        job = await client.generate(f"a {colour} square moving up", seed=1)
        return await client.download(job, tmp_path)

    async def main():
        async with AsyncClient(farm.url, farm.key) as client:
            paths = await asyncio.gather(render(client, "red"), render(client, "blue"))
        return paths, [job.status for job in farm.client.stream(paths[0].stem)]

    paths, statuses = asyncio.run(main())
    assert [clips.meaning(clips.decode(path.read_bytes())) for path in paths] == [("red", "up"), ("blue", "up")]
    assert statuses == ["succeeded"]


def test_a_webhook_verifies_only_as_it_was_sent(farm, receiver):
    job = farm.client.generate(PROMPT, num_inference_steps=1, webhook={"url": receiver.url})
    headers, body, _ = until(lambda: receiver.posts)[0]
    secret = farm.client.webhook_secret()
    event = package.verify_webhook(body, httpx2.Headers(headers), secret)
    assert event.type == "job.succeeded"
    assert event.job.id == job.id
    assert event.batch is None
    for forged in [(body + b" ", headers, secret), (body, {}, secret), (body, headers, "whsec_" + "A" * 44)]:
        with pytest.raises(Unauthorized):
            package.verify_webhook(*forged)
    with pytest.raises(SetupError):
        package.verify_webhook(body, headers, "")
