"""What is timed, in groups. Each sets its stage as it is iterated."""

import base64
import hashlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from socket import create_connection
from urllib.parse import urlsplit

from bench.fleet.api import request
from bench.interfaces.desk import FINISHED, FLEET, PROMPT, QUEUED
from farm.jobs import transitions
from farm.spec.job import Metrics
from farm.spec.weights import PIECE_BYTES

WAIT = {"Prefer": "wait=100"}


def from_start(way, subject):
    started = time.perf_counter()
    way(subject)
    return time.perf_counter() - started


@dataclass(frozen=True)
class Feature:
    """Each interface's function takes what `before` made for it, off the clock."""

    name: str
    size: int
    unit: str
    http: Callable | None = None
    client: Callable | None = None
    cli: Callable | None = None
    dashboard: Callable | None = None
    before: Callable = lambda: None
    clock: Callable = from_start


def render(desk, name, size, unit, inputs=None, **fields):
    """From the request to its files on the user's disk. Two steps, so that the model isn't all that is timed."""
    fields, inputs = {"num_inference_steps": 2, **fields}, inputs or {}
    flags = [f"-n{value}" if key == "n" else f"--{key.replace('_', '-')}={value}" for key, value in fields.items()]
    flags += [f"--input={key}={path}" for key, path in inputs.items()]

    def uploaded(send):
        return {key: send("/v1/files", files={"file": path.read_bytes()}).json()["id"] for key, path in inputs.items()}

    def http(_):
        job = desk.http("/v1/jobs", json={"prompt": PROMPT, "inputs": uploaded(desk.http), **fields}, headers=WAIT)
        for index in range(fields.get("n", 1)):
            desk.file("out.mp4", desk.http(f"/v1/jobs/{job.json()['id']}/content?index={index}").content)

    def dashboard(_):
        form = {f"inputs[{key}]": file for key, file in uploaded(desk.page).items()}
        job = desk.page("/jobs", data={"model": "demo", "prompt": PROMPT, **form, **fields}).json()["id"]
        desk.page(f"/v1/jobs/{job}", headers=WAIT)
        desk.page(f"/jobs/{job}")
        for index in range(fields.get("n", 1)):
            desk.file("out.mp4", desk.page(f"/jobs/{job}/download/{index}").content)

    def client(_):
        desk.client.download_all(desk.client.generate(PROMPT, inputs=inputs, **fields), desk.folder)

    return Feature(name, size, unit, http, client, lambda _: desk.cli("render", PROMPT, *flags), dashboard)


def renders(desk):
    """The only group with a worker. It comes first, while the queue is empty."""
    scale = desk.scale
    desk.site.start("worker")
    desk.client.generate(PROMPT, num_inference_steps=2, seconds=4)
    yield render(desk, "Render a video", 4 * scale, "s", seconds=4 * scale)
    yield render(desk, "Render `n` outputs", scale, "outputs", n=scale)
    yield render(desk, "Render from a photo", 4 * scale, "megapixels", {"image": desk.photo(4 * scale)})
    yield render(desk, "Render on from a 720p video", 3 * scale, "s", {"video": desk.footage(3 * scale)})
    pictures, brief = {"prompt": PROMPT, "n": scale}, {"num_inference_steps": 2}
    yield Feature(
        "Dialect: render pictures",
        scale,
        "outputs",
        lambda _: desk.http("/v1/images/generations", json=pictures | brief),
        lambda _: desk.openai.images.generate(**pictures, extra_body=brief),
    )
    desk.site.kill("worker")


def reads(desk):
    http, client, cli, page, scale = desk.http, desk.client, desk.cli, desk.page, desk.scale
    clip, finished = desk.finished(), (FINISHED * scale, "finished")
    last, queued = client.submit(PROMPT).id, (QUEUED * scale, "queued")
    for name, job, among in [("Read a finished job", clip, finished), ("Read the last queued job", last, queued)]:
        yield Feature(
            name,
            *among,
            lambda job: http(f"/v1/jobs/{job}"),
            client.get,
            partial(cli, "jobs", "get"),
            lambda job: page(f"/jobs/{job}"),
            lambda job=job: job,
        )

    def listing(name, size, unit, limit, **filters):
        def pages(_):
            after = {}
            for start in range(0, limit, 1000):
                found = http("/v1/jobs", params=filters | after | {"limit": min(1000, limit - start)})
                after = {"after": found.json()["last_id"]}

        return Feature(
            name,
            size,
            unit,
            pages,
            lambda _: list(client.jobs(limit=limit, **filters)),
            lambda _: cli("jobs", "list", *(f"--{key}={value}" for key, value in (filters | {"limit": limit}).items())),
            (lambda _: page("/gallery", params={"status": ""} | filters)) if limit == 30 else None,
        )

    yield listing("List 30 finished jobs", *finished, 30, status="succeeded")
    yield listing("List a model that has no jobs", *finished, 30, model="sdxl")
    yield listing("Page through finished jobs", 300 * scale, "jobs", 300 * scale, status="succeeded")
    yield Feature(
        "Dialect: list videos",
        20 * scale,
        "videos",
        lambda _: http(f"/v1/videos?order=asc&limit={20 * scale}"),
        lambda _: desk.openai.videos.list(order="asc", limit=20 * scale),
    )
    stream = client.get(desk.finished(segments=30 * scale)).stream_url
    yield Feature("A long video's playlist", 30 * scale, "segments", lambda _: http(stream))


def overviews(desk):
    def overview(name, unit, path, client, command, page=None):
        ways = [lambda _: desk.http(path), client and (lambda _: client()), command and (lambda _: desk.cli(*command))]
        return Feature(name, FLEET * desk.scale, unit, *ways, page and (lambda _: desk.page(page)))

    client = desk.client
    yield overview("Models; the form", "models", "/v1/models", client.models, ["models", "list"], "/")
    yield overview("The queue", "models and workers", "/v1/queue", client.queue, ["queue"], "/queue")
    yield overview("Workers", "workers", "/v1/workers", client.workers, ["workers", "list"], "/workers")
    yield overview("A month's usage", "accounts", "/v1/usage", client.usage, ["usage"])
    yield overview("Metrics", "of each", "/metrics", None, None)


def waits(desk):
    site, others = desk.site, 50 * desk.scale

    def from_its_end(way, job):
        lease = desk.start(job)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(way, job)
            time.sleep(1)  # for the CLI to start
            started = time.perf_counter()
            with site.db.begin() as tx:
                transitions.succeed(tx, lease, [], Metrics())
            waiting.result()
            return time.perf_counter() - started

    waiting = {"before": lambda: desk.client.submit(PROMPT).id, "clock": from_its_end}
    with ExitStack() as streams:
        for job in desk.copies(desk.client.submit(PROMPT).id, others):
            stream = streams.enter_context(create_connection(("127.0.0.1", urlsplit(site.url).port)))
            stream.sendall(request(f"/v1/jobs/{job}/events", site.key))
        yield Feature(
            "Wait: from a job's end",
            others,
            "open streams",
            lambda job: desk.http(f"/v1/jobs/{job}", headers=WAIT),
            desk.client.wait,
            **waiting,
        )
        yield Feature(
            "Events: from a job's end",
            others,
            "open streams",
            lambda job: desk.http(f"/v1/jobs/{job}/events"),
            lambda job: list(desk.client.stream(job)),
            partial(desk.cli, "jobs", "watch"),
            **waiting,
        )


def changes(desk):
    http, client, cli, page, queued = desk.http, desk.client, desk.cli, desk.page, (QUEUED * desk.scale, "queued")
    yield Feature(
        "Submit",
        *queued,
        lambda _: http("/v1/jobs", json={"prompt": PROMPT}),
        lambda _: client.submit(PROMPT),
        lambda _: cli("render", PROMPT, "--no-wait"),
        lambda _: page("/jobs", data={"model": "demo", "prompt": PROMPT}),
    )
    for action, method, tail, before in [
        ("cancel", "POST", "/cancel", lambda: client.submit(PROMPT).id),
        ("retry", "POST", "/retry", lambda: client.cancel(client.submit(PROMPT)).id),
        ("delete", "DELETE", "", lambda: client.submit(PROMPT).id),
    ]:

        def send(through, job, method=method, tail=tail):
            through(f"/v1/jobs/{job}{tail}", method)

        ways = partial(send, http), getattr(client, action), partial(cli, "jobs", action), partial(send, page)
        yield Feature(action.capitalize(), *queued, *ways, before)


def transfers(desk):
    http, client, cli, page, size = desk.http, desk.client, desk.cli, desk.page, 2 * desk.scale
    content = os.urandom(size << 20)
    path, address = desk.file("input.bin", content), f"data:;base64,{base64.b64encode(content).decode()}"

    def upload(through):
        return through("/v1/files", files={"file": content}).json()["id"]

    yield Feature(
        "Submit with an upload",
        size,
        "MiB",
        lambda _: http("/v1/jobs", json={"prompt": PROMPT, "inputs": {"image": upload(http)}}),
        lambda _: client.submit(PROMPT, inputs={"image": path}),
        lambda _: cli("render", PROMPT, "--image", path, "--no-wait"),
        lambda _: page("/jobs", data={"model": "demo", "prompt": PROMPT, "inputs[image]": upload(page)}),
    )
    yield Feature(
        "Submit with a data URL",
        size,
        "MiB",
        lambda _: http("/v1/jobs", json={"prompt": PROMPT, "inputs": {"image": address}}),
        lambda _: client.submit(PROMPT, inputs={"image": address}),
    )
    yield Feature(
        "Dialect: submit with an upload",
        size,
        "MiB",
        lambda _: http("/v1/videos", data={"prompt": PROMPT}, files={"input_reference": content}),
        lambda _: desk.openai.videos.create(prompt=PROMPT, input_reference=content),
    )
    job = desk.finished(content * 5)
    yield Feature(
        "Download",
        5 * size,
        "MiB",
        lambda _: desk.file("out.mp4", http(f"/v1/jobs/{job}/content").content),
        lambda _: client.download(job, desk.folder / "out.mp4"),
        lambda _: cli("jobs", "download", job),
        lambda _: desk.file("out.mp4", page(f"/jobs/{job}/download/0").content),
    )

    def add_lora(path):
        hashes = []
        with path.open("rb") as file:
            while piece := file.read(PIECE_BYTES):
                hashes.append(hashlib.sha256(piece).hexdigest())
                if http("/v1/weights/missing", json={"pieces": hashes[-1:]}).json()["missing"]:
                    http(f"/v1/weights/{hashes[-1]}", "PUT", content=piece)
        http("/v1/loras", json={"name": "style", "file": hashes})

    ways = add_lora, partial(client.add_lora, "style"), partial(cli, "loras", "add", "style")
    yield Feature("Add a LoRA", 10 * size, "MiB", *ways, before=partial(desk.lora, 10 * size))
    add_lora(stored := desk.lora(10 * size))
    yield Feature("Add that LoRA again", 10 * size, "MiB", *ways, before=lambda: stored)


def batches(desk):
    http, client, cli, size = desk.http, desk.client, desk.cli, (300 * desk.scale, "jobs")
    jobs = [{"prompt": f"{PROMPT}, take {number}", "seconds": 3} for number in range(size[0])]
    shots = desk.file("shots.csv", "\n".join(["prompt;seconds", *(f"{job['prompt']};3" for job in jobs)]).encode())
    yield Feature(
        "Submit a batch; a shot list",
        *size,
        lambda _: http("/v1/batches", json={"jobs": jobs}),
        lambda _: client.submit_batch(jobs),
        lambda _: cli("submit", shots, "--fresh"),
    )
    cli("submit", shots)
    yield Feature("Find a shot list's jobs again", *size, cli=lambda _: cli("submit", shots))

    def submitted():
        return client.submit_batch(jobs).id

    def send(method, tail, batch):
        http(f"/v1/batches/{batch}{tail}", method)

    one = submitted()
    yield Feature("Read a batch", *size, partial(send, "GET", ""), client.get_batch, before=lambda: one)
    for name, method, tail, call, command, before in [
        ("A batch's summary", "GET", "/summary", client.batch_summary, "get", lambda: one),
        ("Cancel a batch", "POST", "/cancel", client.cancel_batch, "cancel", submitted),
        ("Retry a batch", "POST", "/retry", client.retry_batch, "retry", lambda: client.cancel_batch(submitted()).id),
    ]:
        yield Feature(name, *size, partial(send, method, tail), call, partial(cli, "batches", command), before=before)


GROUPS = {group.__name__: group for group in (renders, reads, overviews, waits, changes, transfers, batches)}


def chosen(desk, names):
    if "renders" in names:
        yield from renders(desk)
    desk.fill()
    for name, group in GROUPS.items():
        if name in names and group is not renders:
            yield from group(desk)
