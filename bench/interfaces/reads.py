"""Features that look at the farm, or wait for it."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from socket import create_connection
from urllib.parse import urlsplit

from bench.fleet.api import request
from bench.interfaces.api_only import FINISHED, FLEET, PROMPT, QUEUED
from bench.interfaces.feature import WAIT, Feature
from farm.server.jobs import transitions
from farm.spec.job import Metrics


def reads(api_only):
    http, client, cli, page, scale = api_only.http, api_only.client, api_only.cli, api_only.page, api_only.scale
    clip, finished = api_only.finished(), (FINISHED * scale, "finished")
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
        lambda _: api_only.openai.videos.list(order="asc", limit=20 * scale),
    )
    stream = client.get(api_only.finished(segments=30 * scale)).stream_url
    yield Feature("A long video's playlist", 30 * scale, "segments", lambda _: http(stream))


def overviews(api_only):
    def overview(name, unit, path, client, command, page=None):
        ways = [
            lambda _: api_only.http(path),
            client and (lambda _: client()),
            command and (lambda _: api_only.cli(*command)),
        ]
        return Feature(name, FLEET * api_only.scale, unit, *ways, page and (lambda _: api_only.page(page)))

    client = api_only.client
    yield overview("Models; the form", "models", "/v1/models", client.models, ["models", "list"], "/")
    yield overview("The queue", "models and workers", "/v1/queue", client.queue, ["queue"], "/queue")
    yield overview("Workers", "workers", "/v1/workers", client.workers, ["workers", "list"], "/workers")
    yield overview("A month's usage", "accounts", "/v1/usage", client.usage, ["usage"])
    yield overview("Metrics", "of each", "/metrics", None, None)


def waits(api_only):
    site, others = api_only.site, 50 * api_only.scale

    def from_its_end(way, job):
        lease = api_only.start(job)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(way, job)
            time.sleep(1)  # for the CLI to start
            started = time.perf_counter()
            with site.db.begin() as tx:
                transitions.succeed(tx, lease, [], Metrics())
            waiting.result()
            return time.perf_counter() - started

    waiting = {"before": lambda: api_only.client.submit(PROMPT).id, "clock": from_its_end}
    with ExitStack() as streams:
        for job in api_only.copies(api_only.client.submit(PROMPT).id, others):
            stream = streams.enter_context(create_connection(("127.0.0.1", urlsplit(site.url).port)))
            stream.sendall(request(f"/v1/jobs/{job}/events", site.key))
        yield Feature(
            "Wait: from a job's end",
            others,
            "open streams",
            lambda job: api_only.http(f"/v1/jobs/{job}", headers=WAIT),
            api_only.client.wait,
            **waiting,
        )
        yield Feature(
            "Events: from a job's end",
            others,
            "open streams",
            lambda job: api_only.http(f"/v1/jobs/{job}/events"),
            lambda job: list(api_only.client.stream(job)),
            partial(api_only.cli, "jobs", "watch"),
            **waiting,
        )
