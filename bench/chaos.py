"""Renders demo jobs while every part of the farm is killed, frozen or cut off in turn, then counts the damage.

./run python -m bench.chaos --jobs 1000 --seed 1
"""

import argparse
import hashlib
import os
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import boto3
import httpx2
import redis
from PIL import Image
from standardwebhooks import Webhook

from tests.support.harness import Receiver, Servers, Site, until

LEASE = 3
WORKERS = ["worker-1", "worker-2"]
EXACT = {"quality": "exact", "format": "frames"}
KINDS = {
    "short": (80, {"num_inference_steps": 2}),
    "journalled": (4, {"num_inference_steps": 50}),
    "long": (4, {"num_inference_steps": 2, "seconds": 7}),
    "several": (2, {"num_inference_steps": 2, "n": 2}),
    "from a file": (5, {"num_inference_steps": 2}),
    "a stage": (5, {"num_inference_steps": 2}),
}
REQUESTS = {
    (kind, colour): {"prompt": f"a {colour} circle moving left", "seed": seed, **EXACT, **fields}
    for kind, (_, fields) in KINDS.items()
    for seed, colour in enumerate(["red", "blue"])
}


class Faults:
    """Each method breaks something, and leaves it broken for as long as it means to."""

    def __init__(self, servers, site, receiver, dice):
        self._servers, self._site, self._receiver, self._dice = servers, site, receiver, dice

    def _busy_worker(self):
        busy = [name for name in WORKERS if self._site.worker(name).get("state") == "rendering"]
        return self._dice.choice(busy or WORKERS)

    def kill_worker(self):
        self._site.kill(self._busy_worker())

    def drain_worker(self):
        self._site.send(self._busy_worker(), signal.SIGTERM)

    def kill_engine(self):
        with suppress(StopIteration):
            self._site.engine(self._busy_worker()).kill()

    def freeze_worker(self):
        self._site.send(name := self._busy_worker(), signal.SIGSTOP)
        time.sleep(LEASE + 2)
        self._site.send(name, signal.SIGCONT)

    def kill_api(self):
        self._site.kill("api")

    def kill_keeper(self):
        self._site.kill("keeper")

    def flush_redis(self):
        with redis.from_url(self._site.env["FARM_REDIS_URL"]) as connection:
            connection.flushall()

    def kill_redis(self):
        self._servers.kill("valkey")
        time.sleep(3)

    def restart_postgres(self):
        self._servers.kill("postgres")
        time.sleep(self._dice.uniform(0, LEASE + 1))

    def stop_s3(self):
        self._servers.kill("garage")
        time.sleep(LEASE + 1)

    def stop_receiver(self):
        self._receiver.stop()
        time.sleep(3)
        self._receiver.start()


FAULTS = [name for name in vars(Faults) if not name.startswith("_")]


def digests(job):
    return [hashlib.sha256(httpx2.get(output.url).raise_for_status().content).hexdigest() for output in job.outputs]


def run(folder, jobs, seed, calm_seconds):
    """The counts. Every kind of fault happens at least once, and faults go on until the queue is empty."""
    dice, done = random.Random(seed), Counter()
    chosen = [*REQUESTS, *dice.choices(list(REQUESTS), [KINDS[kind][0] for kind, _ in REQUESTS], k=jobs)][:jobs]
    dice.shuffle(chosen)
    settings = {"lease_seconds": LEASE, "journal_seconds": 0.3, "max_batch": 4, "OMP_NUM_THREADS": 1}
    with Servers(folder) as servers, Site(servers, **settings) as site, Receiver() as receiver:
        site.start(*WORKERS, "api", "keeper")
        secret = site.client.request("GET", "/v1/webhooks/secret")["secret"]
        finals = defaultdict(list)

        def verify(post):
            """On arrival, since a signature is good for five minutes."""
            event = Webhook(secret).verify(post.body, dict(post.headers))
            finals[event["data"]["id"]].append(post.headers["webhook-id"])

        receiver.answer = verify
        Image.effect_mandelbrot((128, 128), (-2, -1, 1, 1), 20).save(folder / "still.png")
        still = site.client.upload(folder / "still.png")

        def request(key):
            """A stage's source is submitted just before it, and has no webhook."""
            if key[0] == "a stage":
                return REQUESTS[key] | {"inputs": {"video": site.client.submit(**REQUESTS[key] | {"format": "mov"}).id}}
            return REQUESTS[key] | {"inputs": {"image": still} if key[0] == "from a file" else {}}

        calm = site.client.generate_batch(map(request, REQUESTS))
        undisturbed = dict(zip(REQUESTS, map(digests, calm), strict=True))
        faults, waiting, submitted = Faults(servers, site, receiver, dice), iter(chosen), []

        def submit(key):
            time.sleep(0.02)
            return site.client.submit(**request(key), webhook={"url": receiver.url}).id

        def unfinished():
            return site.client.request("GET", "/v1/jobs?status=queued")["data"] or not all(f.done() for f in submitted)

        with ThreadPoolExecutor(1) as submitter:
            while not done or unfinished():
                for fault in dice.sample(FAULTS, len(FAULTS)):
                    share = zip(range(min(40, -(-jobs // len(FAULTS)))), waiting, strict=False)
                    submitted += [submitter.submit(submit, key) for _, key in share]
                    time.sleep(dice.uniform(0.5, 2 * calm_seconds))
                    getattr(faults, fault)()
                    done[fault] += 1
                    servers.revive()
                    site.revive()
            submitted += [submitter.submit(submit, key) for key in waiting]
        accepted = dict(zip((future.result() for future in submitted), chosen, strict=True))

        def settled():
            servers.revive()
            site.revive()
            pending = (
                "SELECT 1 FROM deliveries WHERE due_at IS NOT NULL UNION SELECT 1 FROM jobs WHERE finished_at IS NULL"
            )
            return not site.sql(f"{pending} UNION SELECT 1 FROM objects WHERE sweep_at IS NOT NULL")

        site.client.request("GET", "/readyz")
        with suppress(TimeoutError):
            until(settled, 180, 0.5)
        return tally(site, accepted, undisturbed, finals) | {"faults": dict(done)}


def tally(site, accepted, undisturbed, finals):
    stored = {row["id"] for row in site.sql("SELECT id FROM jobs WHERE request->>'webhook' IS NOT NULL")}
    jobs = [site.client.get(job_id) for job_id in accepted.keys() & stored]
    outcomes = [[attempt.outcome for attempt in job.attempts] for job in jobs]
    s3 = site.settings
    client = boto3.client(
        "s3",
        endpoint_url=s3.s3_endpoint,
        region_name=s3.s3_region,
        aws_access_key_id=s3.s3_access_key,
        aws_secret_access_key=s3.s3_secret_key.get_secret_value(),
    )
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=s3.s3_bucket)
    held = {row["key"] for row in site.sql("SELECT key FROM artifacts UNION SELECT key FROM files")}
    [counted] = site.sql("SELECT coalesce(sum(queued + blocked), 0) AS n FROM tallies")
    damage = {
        "miscounted as queued": abs(int(counted["n"]) - len(site.sql("SELECT 1 FROM jobs WHERE status = 'queued'"))),
        "lost": len(accepted.keys() - stored),
        "made twice": len(stored - accepted.keys()),
        "stuck": sum(not job.done for job in jobs),
        "failed": sum(job.status == "failed" for job in jobs),
        "published twice": sum(
            o.count("succeeded") > 1 or len(set(finals[j.id])) > 1 for j, o in zip(jobs, outcomes, strict=True)
        ),
        "wrong": sum(job.status == "succeeded" and digests(job) != undisturbed[accepted[job.id]] for job in jobs),
        "final webhooks missing": sum(not finals[job_id] for job_id in accepted),
        "stray objects": len({entry["Key"] for page in pages for entry in page["Contents"]} - held),
    }
    return {
        "jobs": len(accepted),
        "damage": damage,
        "attempts": dict(Counter(outcome for some in outcomes for outcome in some)),
        "replayed calls": sum(job.metrics.replayed_calls for job in jobs if job.metrics),
        "webhooks verified": sum(map(len, finals.values())),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--calm", type=float, default=3, help="mean seconds between faults")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the logs and data")
    args = parser.parse_args()
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        counts = run(args.keep or Path(scratch), args.jobs, args.seed, args.calm)
    for name, value in counts.items():
        print(f"{name}: {value}")
    print(f"{time.monotonic() - started:.0f} s on {os.cpu_count()} cores")
    raise SystemExit(any(counts["damage"].values()))


if __name__ == "__main__":
    main()
