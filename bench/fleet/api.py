"""The API under load, with auth on, beside the baseline with none; and one account's flood beside another's one job.

./run python -m bench.fleet.api
"""

import asyncio
import resource
import statistics
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from bench.command_line import read_options
from bench.fleet import sleeper
from bench.fleet.side_by_side import side_by_side
from bench.raw_http import get_request, read_reply
from bench.timing import say, seconds_of
from farm import Client
from farm.server.jobs import transitions
from tests.support.harness import until

CONNECTIONS = 16
API_PROCESSES = 2
CONNECTION_SECONDS = 0.5
"""Connections are made anew this often, because gunicorn may hand all of them to one process."""
ROUNDS = 9
STREAMS = 1000
STREAMS_SECONDS = 22
BATCH_JOBS = 10_000
STARTED_BETWEEN = "SELECT 1 FROM jobs WHERE started_at > %(after)s AND started_at < %(before)s"


@dataclass(frozen=True)
class Target:
    port: int
    requests: list[bytes]
    """One for each connection, which reads a job of its own."""


async def count_reads(port, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    deadline = time.monotonic() + CONNECTION_SECONDS
    count = 0
    while time.monotonic() < deadline:
        writer.write(request)
        await read_reply(reader)
        count += 1
    writer.close()
    return count


async def reads_per_second(target, seconds):
    started = time.monotonic()
    count = 0
    while time.monotonic() < started + seconds:
        counts = await asyncio.gather(*(count_reads(target.port, request) for request in target.requests))
        count += sum(counts)
    return count / (time.monotonic() - started)


async def reads_beside_streams(target, stream_requests):
    streams = []
    for request in stream_requests:
        reader, writer = await asyncio.open_connection("127.0.0.1", target.port)
        writer.write(request)
        await reader.readuntil(b"event: job.queued")
        streams.append(writer)
    rate = await reads_per_second(target, STREAMS_SECONDS)
    for stream in streams:
        stream.close()
    return rate


def farm_targets(site):
    """For jobs of each status."""

    def submit(**request):
        return [job.id for job in site.client.submit_batch([request] * CONNECTIONS).jobs]

    finished = submit(model="sleeper", num_inference_steps=1)
    for job_id in finished:
        site.client.wait(job_id)
    running = submit(prompt="red")
    queued = submit(prompt="red")
    with site.db.begin() as tx:
        transitions.start(tx, running, "nobody", 3600)
    port = urlsplit(site.url).port
    return {
        status: Target(port, [get_request(f"/v1/jobs/{job_id}", site.key) for job_id in job_ids])
        for status, job_ids in {"finished": finished, "running": running, "queued": queued}.items()
    }


def baseline_targets(bench, folder):
    """The baseline does the same work for a running job as for a queued one."""

    def submit():
        jobs = bench.baseline.submit([{"model": folder}] * CONNECTIONS)
        return Target(bench.baseline.port, [get_request(f"/jobs/{job['id']}", "") for job in jobs])

    finished = submit()
    bench.site.sql("UPDATE baseline_jobs SET status = 'succeeded' RETURNING 1")
    queued = submit()
    return {"finished": finished, "running": queued, "queued": queued}


def compare_reads(status, farm_target, baseline_target, seconds):
    """The two sides take turns, so that a noisy moment hits both."""
    farm_rates = []
    baseline_rates = []
    for _ in range(ROUNDS):
        farm_rates.append(asyncio.run(reads_per_second(farm_target, seconds)))
        baseline_rates.append(asyncio.run(reads_per_second(baseline_target, seconds)))
    farm = statistics.median(farm_rates)
    baseline = statistics.median(baseline_rates)
    say(f"status of a {status} job: {farm:.0f}/s; baseline {baseline:.0f}/s; {farm / baseline:.2f}x")


def measure_reads_beside_streams(site, target):
    watched = site.client.submit_batch([{"prompt": "red"}] * STREAMS).jobs
    stream_requests = [get_request(f"/v1/jobs/{job.id}/events", site.key) for job in watched]
    alone = asyncio.run(reads_per_second(target, STREAMS_SECONDS))
    crowded = asyncio.run(reads_beside_streams(target, stream_requests))
    say(f"beside {STREAMS:,} event streams: {crowded:.0f}/s, {crowded / alone:.0%} of {alone:.0f}/s")


def compare_batches(bench, folder):
    jobs = [{"prompt": f"shot {number}"} for number in range(BATCH_JOBS)]
    farm = seconds_of(lambda: bench.site.http.post("/v1/batches", json={"jobs": jobs}).raise_for_status())
    baseline = seconds_of(bench.baseline.submit, [job | {"model": folder} for job in jobs])
    say(f"a batch of {BATCH_JOBS:,}: {farm:.2f} s; baseline {baseline:.2f} s")


def measure_fairness(site):
    request = {"model": "sleeper", "num_inference_steps": 4}
    flood = site.client.submit_batch([request] * BATCH_JOBS)
    key = site.client.request("POST", "/v1/keys", json={"name": "other"})["key"]
    other_account = Client(site.url, key)
    until(lambda: site.client.get(flood.jobs[1]).done)
    overtaken_by = []
    for number in range(10):
        time.sleep(0.5 + number / 17)  # so that each arrives at another moment of a running job
        job = other_account.generate(**request)
        overtaken_by.append(len(site.sql(STARTED_BETWEEN, after=job.created_at, before=job.started_at)))
    say(f"jobs of a flood of {BATCH_JOBS:,} that started while another account's job waited: {overtaken_by}")
    say("in the baseline, the whole flood goes first")


def main():
    options = read_options(__doc__, seconds=1.0)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with side_by_side(api_processes=API_PROCESSES) as bench:
        site = bench.site
        bench.baseline.start_api(API_PROCESSES)
        site.client.set_limits("admin", requests_per_second=10**6)
        folder = sleeper.add_to(site, bench.scratch)
        site.start("worker", models="sleeper", max_batch=1, **sleeper.environment(call_seconds=0.1))
        farm = farm_targets(site)
        baseline = baseline_targets(bench, folder)
        for status in farm:
            compare_reads(status, farm[status], baseline[status], options.seconds)
        measure_reads_beside_streams(site, farm["finished"])
        compare_batches(bench, folder)
        measure_fairness(site)


if __name__ == "__main__":
    main()
