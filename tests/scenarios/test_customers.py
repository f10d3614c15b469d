"""Budgets and erasing, with a real worker and keeper."""

import io
from contextlib import closing

import numpy as np
from PIL import Image

from farm.cli.local import garage
from farm.server.db import schema
from tests.support import clips, small_files
from tests.support.customers import customer
from tests.support.harness import until

MARK = "xyzzy"
LONG = {"model": "demo", "seconds": 60, "num_inference_steps": 2, "seed": 1}


def keys_in_bucket(site):
    with closing(garage.s3_client(site.servers.identity)) as s3:
        listing = s3.get_paginator("list_objects_v2")
        pages = list(listing.paginate(Bucket=site.settings.s3_bucket, Prefix=f"{site.settings.s3_prefix}/"))
    return {found["Key"] for page in pages for found in page.get("Contents", []) if "/probes/" not in found["Key"]}


def tables_that_mention(site, words):
    pattern = "|".join(words)
    mentions = "SELECT 1 FROM {} t WHERE t::text ~ %(pattern)s LIMIT 1"
    return [name for name in schema.metadata.tables if site.sql(mentions.format(name), pattern=pattern)]


def picture():
    content = io.BytesIO()
    Image.new("RGB", (128, 128), "red").save(content, "png")
    return content.getvalue()


def test_an_account_erased_in_mid_render_leaves_nothing_in_the_database_or_the_bucket(farm):
    before = keys_in_bucket(farm)
    unreachable = {"url": f"http://127.0.0.1:9/{MARK}"}
    fields = {"model": "demo", "num_inference_steps": 2, "webhook": unreachable, "metadata": {"note": MARK}}
    with customer(farm) as client:
        file_id = client.upload(picture())
        finished = client.generate(MARK, **fields, name=MARK, inputs={"image": small_files.data_url(picture())})
        deleted = client.generate(MARK, **fields)
        client.delete(deleted)
        running = client.submit(MARK, **fields | LONG, inputs={"image": file_id})
        batch = client.submit_batch([{"prompt": MARK, "inputs": {"video": running}}], webhook=unreachable)
        until(lambda: client.get(running).segments)
        words = [MARK, client.name, file_id, batch.id, *(job.id for job in (finished, deleted, running, *batch.jobs))]
        assert {"jobs", "deliveries", "objects", "accounts"} <= set(tables_that_mention(farm, words))
        [account] = farm.sql("SELECT id FROM accounts WHERE name = %(name)s", name=client.name)
        assert client.get(running).status == "running"

        farm.client.erase_account(client.name)

    until(lambda: not tables_that_mention(farm, words))
    until(lambda: keys_in_bucket(farm) <= before)  # the keeper deletes them one sweep at a time
    assert farm.sql("SELECT * FROM usage WHERE account_id = %(id)s", **account) == []
    assert farm.client.generate("a red circle", model="demo", num_inference_steps=2)


def test_a_job_that_overruns_its_budget_is_stopped_and_its_retry_goes_on(farm):
    request = LONG | {"seconds": 30}
    with customer(farm) as client:
        job = client.submit("a red circle moving left", **request)
        until(lambda: client.get(job).segments)
        farm.client.set_limits(client.name, budget_gpu_seconds=0.001)
        stopped = client.wait(job)
        assert stopped.error.code == "over_budget"
        assert np.isclose(sum(row.gpu_seconds for row in client.usage()), stopped.gpu_seconds)

        farm.client.set_limits(client.name, budget_gpu_seconds=None)
        retry = client.retry(job)
        assert retry.segments >= stopped.segments > 0
        assert len(clips.frames_of(client.wait(retry))) == 30 * 8
