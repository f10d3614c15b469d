"""The API under load, with auth on, beside the baseline with none; and one account's flood beside another's one job.

./run python -m bench.fleet.api
"""

import asyncio
import resource
import statistics
import time
from urllib.parse import urlsplit

from bench.fleet import sleeper
from bench.fleet.stage import options, say, stage
from farm import Client
from farm.server.jobs import transitions
from tests.support.harness import until

CONNECTIONS, PROCESSES, ROUND_SECONDS = 16, 2, 0.5


def request(path, key):
    return f"GET {path} HTTP/1.1\r\nHost: farm\r\nAuthorization: Bearer {key}\r\n\r\n".encode()


async def reads_per_second(port, messages, seconds):
    """On bare sockets, since the client shares the cores with the servers. Each connection reads a job of its own.

    It connects anew every so often, because gunicorn may hand all the connections to one process.
    """

    async def reader(message):
        incoming, outgoing = await asyncio.open_connection("127.0.0.1", port)
        count, deadline = 0, time.monotonic() + ROUND_SECONDS
        while time.monotonic() < deadline:
            outgoing.write(message)
            head = (await incoming.readuntil(b"\r\n\r\n")).lower()
            assert head.startswith(b"http/1.1 200"), head
            await incoming.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            count += 1
        outgoing.close()
        return count

    started, count = time.monotonic(), 0
    while time.monotonic() < started + seconds:
        count += sum(await asyncio.gather(*map(reader, messages)))
    return count / (time.monotonic() - started)


async def rates(targets, seconds):
    """The median of nine rounds, taken in turn, so that a noisy moment hits both sides."""
    rounds = [{name: await reads_per_second(*target, seconds) for name, target in targets.items()} for _ in range(9)]
    return {name: statistics.median(each[name] for each in rounds) for name in targets}


async def beside_streams(port, key, jobs, target, seconds):
    streams = []
    for job in jobs:
        incoming, outgoing = await asyncio.open_connection("127.0.0.1", port)
        outgoing.write(request(f"/v1/jobs/{job.id}/events", key))
        await incoming.readuntil(b"event: job.queued")
        streams.append(outgoing)
    rate = await reads_per_second(*target, seconds)
    for stream in streams:
        stream.close()
    return rate


def reads(site, baseline, folder, seconds):
    def submit(**fields):
        return [job.id for job in site.client.submit_batch([fields] * CONNECTIONS).jobs]

    def submit_theirs():
        return [job["id"] for job in baseline.submit([{"model": folder}] * CONNECTIONS)]

    ours = {"finished": [site.client.wait(job).id for job in submit(model="sleeper", num_inference_steps=1)]}
    ours |= {"running": submit(prompt="red"), "queued": submit(prompt="red")}
    with site.db.begin() as tx:
        transitions.start(tx, ours["running"], "nobody", 3600)
    theirs = {"finished": submit_theirs()}
    site.sql("UPDATE baseline_jobs SET status = 'succeeded' RETURNING 1")
    theirs["running"] = theirs["queued"] = submit_theirs()
    port = urlsplit(site.url).port
    targets = {kind: (port, [request(f"/v1/jobs/{job}", site.key) for job in jobs]) for kind, jobs in ours.items()}
    for kind, target in targets.items():
        other = (baseline.port, [request(f"/jobs/{job}", "") for job in theirs[kind]])
        found = asyncio.run(rates({"farm": target, "baseline": other}, seconds))
        say(
            f"status of a {kind} job: {found['farm']:.0f}/s; baseline {found['baseline']:.0f}/s; "
            f"{found['farm'] / found['baseline']:.2f}x"
        )
    target = targets["finished"]
    watched = site.client.submit_batch([{"prompt": "red"}] * 1000).jobs
    alone = asyncio.run(reads_per_second(*target, 22))
    crowded = asyncio.run(beside_streams(port, site.key, watched, target, 22))
    say(f"beside 1,000 event streams: {crowded:.0f}/s, {crowded / alone:.0%} of {alone:.0f}/s")


def batch(site, baseline, folder):
    started = time.perf_counter()
    site.http.post("/v1/batches", json={"jobs": [{"prompt": f"shot {n}"} for n in range(10_000)]}).raise_for_status()
    between = time.perf_counter()
    baseline.submit([{"model": folder, "prompt": f"shot {n}"} for n in range(10_000)])
    say(f"a batch of 10,000: {between - started:.2f} s; baseline {time.perf_counter() - between:.2f} s")


def fairness(site):
    flood = site.client.submit_batch([{"model": "sleeper", "num_inference_steps": 4}] * 10_000)
    other, ahead = Client(site.url, site.client.request("POST", "/v1/keys", json={"name": "other"})["key"]), []
    until(lambda: site.client.get(flood.jobs[1]).done)
    for turn in range(10):
        time.sleep(0.5 + turn / 17)
        job = other.generate(model="sleeper", num_inference_steps=4)
        between = "SELECT 1 FROM jobs WHERE started_at > %(created_at)s AND started_at < %(started_at)s"
        ahead.append(len(site.sql(between, created_at=job.created_at, started_at=job.started_at)))
    say(
        f"jobs of a flood of 10,000 that started while another account's job waited: {ahead}; the baseline's go first, "
        "all"
    )


def main():
    args = options(__doc__, seconds=1.0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with stage(api_processes=PROCESSES) as (site, baseline, scratch):
        site.start("api", "keeper")
        baseline.start_api(PROCESSES)
        site.client.request("PATCH", "/v1/accounts/admin", json={"requests_per_second": 10**6})
        site.add_model("sleeper", folder := str(sleeper.saved(scratch / "sleeper")))
        site.start("worker", models="sleeper", max_batch=1, **sleeper.environment(0.1))
        reads(site, baseline, folder, args.seconds)
        batch(site, baseline, folder)
        fairness(site)


if __name__ == "__main__":
    main()
