"""Features for running a farm for other people: estimates, budgets, accounts, timelines, search and batches."""

import os
from itertools import count

from sqlalchemy import update

from bench.interfaces import history
from bench.interfaces.feature import Feature
from bench.interfaces.history import FINISHED_JOBS, FLEET_SIZE, QUEUED_JOBS
from bench.interfaces.interfaces import PROMPT, upload
from bench.interfaces.sample_files import MIB
from bench.interfaces.writes import FORM, submit
from farm import Client
from farm.server.db.schema import jobs

PAGE = 30


def customers(farm):
    yield _estimate(farm)
    yield _search(farm, "Search for a word that every job has", "circle")
    yield _search(farm, "Search for a word that none has", "walrus")
    yield _timeline(farm)
    yield _list_files(farm, size=30 * farm.scale)
    yield _list_batches(farm)
    yield _zip_of_batch(farm, size=30 * farm.scale)
    yield Feature(
        "List accounts",
        FLEET_SIZE * farm.scale,
        "accounts",
        http=lambda _: farm.http("/v1/accounts"),
        client=lambda _: farm.client.accounts(),
        cli=lambda _: farm.cli("accounts", "list"),
        dashboard=lambda _: farm.dashboard("/accounts"),
    )
    yield _erase(farm, size=300 * farm.scale)
    farm.client.set_limits("admin", budget_gpu_seconds=10**9)
    yield submit(farm, "Submit within a budget")
    farm.client.set_limits("admin", budget_gpu_seconds=None)


def _estimate(farm):
    return Feature(
        "Estimate a job",
        QUEUED_JOBS * farm.scale,
        "queued",
        http=lambda _: farm.http("/v1/estimates", json={"prompt": PROMPT}),
        client=lambda _: farm.client.estimate(PROMPT),
        cli=lambda _: farm.cli("render", PROMPT, "--estimate"),
        dashboard=lambda _: farm.dashboard("/estimate", data=FORM),
    )


def _search(farm, name, word):
    return Feature(
        name,
        FINISHED_JOBS * farm.scale,
        "finished",
        http=lambda _: farm.http("/v1/jobs", params={"q": word, "limit": PAGE}),
        client=lambda _: list(farm.client.jobs(q=word, limit=PAGE)),
        cli=lambda _: farm.cli("jobs", "list", f"--search={word}", f"--limit={PAGE}"),
        dashboard=lambda _: farm.dashboard("/gallery", params={"q": word, "status": ""}),
    )


def _timeline(farm):
    job_id = history.finished_job(farm)
    return Feature(
        "A job's timeline",
        FINISHED_JOBS * farm.scale,
        "finished",
        http=lambda _: farm.http(f"/v1/jobs/{job_id}/timeline"),
        client=lambda _: farm.client.timeline(job_id),
        cli=lambda _: farm.cli("jobs", "timeline", job_id),
    )


def _list_files(farm, size):
    for _ in range(size):
        upload(farm.http, os.urandom(100))
    return Feature(
        "List uploads",
        size,
        "files",
        http=lambda _: farm.http("/v1/files"),
        client=lambda _: list(farm.client.files()),
        cli=lambda _: farm.cli("files", "list"),
    )


def _list_batches(farm):
    size = 30 * farm.scale
    for _ in range(PAGE):
        farm.client.submit_batch([{"prompt": PROMPT}] * size)
    return Feature(
        f"List {PAGE} batches",
        size,
        "jobs each",
        http=lambda _: farm.http("/v1/batches", params={"limit": PAGE}),
        client=lambda _: list(farm.client.batches(limit=PAGE)),
        cli=lambda _: farm.cli("batches", "list", f"--limit={PAGE}"),
        dashboard=lambda _: farm.dashboard("/batches"),
    )


def _zip_of_batch(farm, size):
    batch_id = farm.client.submit_batch([{"prompt": PROMPT}]).id
    finished = history.copy_job(farm, history.finished_job(farm, os.urandom(MIB)), size)
    with farm.site.db.begin() as tx:
        tx.run(update(jobs).where(jobs.c.id.in_(finished)).values(batch_id=batch_id))
    return Feature(
        "Download a batch",
        size,
        "files of 1 MiB",
        http=lambda _: farm.download(farm.http, f"/v1/batches/{batch_id}/content"),
        client=lambda _: farm.client.download_batch(batch_id, farm.folder),
        cli=lambda _: farm.cli("batches", "download", batch_id),
        dashboard=lambda _: farm.download(farm.dashboard, f"/batches/{batch_id}/download"),
    )


def _erase(farm, size):
    names = (f"customer-{number}" for number in count())

    def new_account():
        name = next(names)
        farm.client.create_key(name)
        with Client(farm.site.url, farm.site.key, account=name) as client:
            client.submit_batch([{"prompt": PROMPT}] * size)
        return name

    return Feature(
        "Erase an account",
        size,
        "jobs",
        http=lambda name: farm.http(f"/v1/accounts/{name}", "DELETE"),
        client=farm.client.erase_account,
        cli=lambda name: farm.cli("accounts", "erase", name, "--yes"),
        dashboard=lambda name: farm.dashboard(f"/v1/accounts/{name}", "DELETE"),
        prepare=new_account,
    )
