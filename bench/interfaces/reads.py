"""Features that look at the farm, or wait for it."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from socket import create_connection
from urllib.parse import urlsplit

from bench.interfaces import history
from bench.interfaces.feature import Feature
from bench.interfaces.history import FINISHED_JOBS, FLEET_SIZE, QUEUED_JOBS
from bench.interfaces.interfaces import WAIT
from bench.raw_http import get_request
from farm.server.jobs import transitions
from farm.spec.job import Metrics

API_PAGE = 1000
GALLERY_PAGE = 30


def reads(farm):
    finished = FINISHED_JOBS * farm.scale
    yield _read_job(farm, "Read a finished job", finished, "finished", history.finished_job(farm))
    yield _read_job(farm, "Read the last queued job", QUEUED_JOBS * farm.scale, "queued", farm.queued_job())
    yield _list_jobs(farm, "List 30 finished jobs", finished, "finished", GALLERY_PAGE, status="succeeded")
    yield _list_jobs(farm, "List a model that has no jobs", finished, "finished", GALLERY_PAGE, model="sdxl")
    many = 300 * farm.scale
    yield _list_jobs(farm, "Page through finished jobs", many, "jobs", many, status="succeeded")
    videos = 20 * farm.scale
    yield Feature(
        "Dialect: list videos",
        videos,
        "videos",
        http=lambda _: farm.http(f"/v1/videos?order=asc&limit={videos}"),
        client=lambda _: farm.openai.videos.list(order="asc", limit=videos),
    )
    segments = 30 * farm.scale
    playlist = farm.client.get(history.finished_job(farm, segments=segments)).stream_url
    yield Feature("A long video's playlist", segments, "segments", http=lambda _: farm.http(playlist))


def _read_job(farm, name, size, unit, job_id):
    return Feature(
        name,
        size,
        unit,
        http=lambda _: farm.http(f"/v1/jobs/{job_id}"),
        client=lambda _: farm.client.get(job_id),
        cli=lambda _: farm.cli("jobs", "get", job_id),
        dashboard=lambda _: farm.dashboard(f"/jobs/{job_id}"),
    )


def _list_jobs(farm, name, size, unit, limit, **filters):
    def through_http(_):
        cursor = {}
        for listed in range(0, limit, API_PAGE):
            page = farm.http("/v1/jobs", params=filters | cursor | {"limit": min(API_PAGE, limit - listed)})
            cursor = {"after": page.json()["last_id"]}

    def through_gallery(_):
        farm.dashboard("/gallery", params={"status": ""} | filters)

    flags = [f"--{key}={value}" for key, value in filters.items()]
    return Feature(
        name,
        size,
        unit,
        http=through_http,
        client=lambda _: list(farm.client.jobs(limit=limit, **filters)),
        cli=lambda _: farm.cli("jobs", "list", *flags, f"--limit={limit}"),
        dashboard=through_gallery if limit == GALLERY_PAGE else None,
    )


def overviews(farm):
    size = FLEET_SIZE * farm.scale
    yield Feature(
        "Models; the form",
        size,
        "models",
        http=lambda _: farm.http("/v1/models"),
        client=lambda _: farm.client.models(),
        cli=lambda _: farm.cli("models", "list"),
        dashboard=lambda _: farm.dashboard("/"),
    )
    yield Feature(
        "The queue",
        size,
        "models and workers",
        http=lambda _: farm.http("/v1/queue"),
        client=lambda _: farm.client.queue(),
        cli=lambda _: farm.cli("queue"),
        dashboard=lambda _: farm.dashboard("/queue"),
    )
    yield Feature(
        "Workers",
        size,
        "workers",
        http=lambda _: farm.http("/v1/workers"),
        client=lambda _: farm.client.workers(),
        cli=lambda _: farm.cli("workers", "list"),
        dashboard=lambda _: farm.dashboard("/workers"),
    )
    yield Feature(
        "A month's usage",
        size,
        "accounts",
        http=lambda _: farm.http("/v1/usage"),
        client=lambda _: farm.client.usage(),
        cli=lambda _: farm.cli("usage"),
    )
    yield Feature("Metrics", size, "of each", http=lambda _: farm.http("/metrics"))


def waits(farm):
    other_streams = 50 * farm.scale
    address = ("127.0.0.1", urlsplit(farm.site.url).port)
    waiting = {"prepare": farm.queued_job, "timer": partial(_seconds_from_job_end, farm)}
    with ExitStack() as streams:
        for job_id in history.copy_job(farm, farm.queued_job(), other_streams):
            stream = streams.enter_context(create_connection(address))
            stream.sendall(get_request(f"/v1/jobs/{job_id}/events", farm.site.key))
        yield Feature(
            "Wait: from a job's end",
            other_streams,
            "open streams",
            http=lambda job_id: farm.http(f"/v1/jobs/{job_id}", headers=WAIT),
            client=farm.client.wait,
            **waiting,
        )
        yield Feature(
            "Events: from a job's end",
            other_streams,
            "open streams",
            http=lambda job_id: farm.http(f"/v1/jobs/{job_id}/events"),
            client=lambda job_id: list(farm.client.stream(job_id)),
            cli=partial(farm.cli, "jobs", "watch"),
            **waiting,
        )


def _seconds_from_job_end(farm, wait, job_id):
    lease = history.start_job(farm, job_id)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(wait, job_id)
        time.sleep(1)  # for the CLI to start
        ended = time.perf_counter()
        with farm.site.db.begin() as tx:
            transitions.succeed(tx, lease, [], Metrics())
        waiting.result()
        return time.perf_counter() - ended
