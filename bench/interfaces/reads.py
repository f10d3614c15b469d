"""Features that look at the farm, or wait for it."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from socket import create_connection
from urllib.parse import urlsplit

from bench.fleet.api import request
from bench.interfaces.desk import FINISHED, FLEET, PROMPT, QUEUED
from bench.interfaces.feature import WAIT, Feature
from farm.jobs import transitions
from farm.spec.job import Metrics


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
