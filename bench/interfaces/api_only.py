"""One farm's four interfaces, and the history and files that the features are timed on."""

import hashlib
import io
import json
import os
import subprocess
import sys

import av
import openai
from PIL import Image

from farm.server.fleet import workers
from farm.server.jobs import transitions
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.lease import Lease
from farm.server.storage import ledger
from farm.server.storage.bucket import Bucket
from farm.spec.admin import Worker
from farm.spec.job import Metrics

PROMPT = "a red circle moving left"
FINISHED, QUEUED, FLEET = 10_000, 1000, 10
"""A usual farm's jobs; and its workers, its models, and its accounts with a month of usage."""
COPIES = """
WITH made AS (
    INSERT INTO jobs (id, account_id, model, shape, work, request, priority, status, started_at, finished_at, attempt,
                      progress, metrics)
    SELECT 'job_' || left(md5(random()::text), 24), account_id, model, shape, work, request, 0, status, started_at,
           finished_at, attempt, progress, metrics
    FROM jobs, generate_series(1, %(count)s) WHERE id = %(like)s RETURNING id),
tried AS (INSERT INTO attempts
          SELECT id, number, worker, 0, started_at, finished_at, outcome FROM made, attempts WHERE job_id = %(like)s),
files AS (INSERT INTO artifacts
          SELECT id, role, part, position, key, facts FROM made, artifacts WHERE job_id = %(like)s)
SELECT id FROM made"""
USAGE = """
WITH users AS (INSERT INTO accounts (name, link_secret, webhook_secret)
               SELECT 'user ' || n, '', '' FROM generate_series(1, %(count)s) n RETURNING id)
INSERT INTO usage (account_id, model, day, gpu_seconds, succeeded)
SELECT id, 'demo', current_date - ago, 60, 1 FROM users, generate_series(0, 29) ago"""
MODELS = """
INSERT INTO models (name, source, options, preset, card)
SELECT 'model-' || n, source, options, false, card FROM models, generate_series(1, %(count)s) n
WHERE name = 'demo'"""


class ApiOnly:
    def __init__(self, site, visitor, scale):
        self.site, self.scale, self.client, self.folder = site, scale, site.client, site.folder.path
        self.http, self.page = (self._checked(session) for session in (site.http, visitor))
        self.openai = openai.OpenAI(base_url=f"{site.url}/v1", api_key=site.key)
        self.client.set_limits("admin", requests_per_second=10**6, max_queued=10**7)

    @staticmethod
    def _checked(session):
        def send(path, method=None, **options):
            method = method or ("POST" if options.keys() & {"json", "data", "files"} else "GET")
            return session.request(method, path, follow_redirects=True, **options).raise_for_status()

        return send

    def cli(self, *arguments):
        command = [sys.executable, "-m", "farm", *map(str, arguments)]
        subprocess.run(command, env=self.site.environment(), cwd=self.folder, check=True, capture_output=True)

    def copies(self, job_id, count):
        parts = (min(20_000, count - start) for start in range(0, count, 20_000))
        return [row["id"] for part in parts for row in self.site.sql(COPIES, like=job_id, count=part)]

    def fill(self):
        self.copies(self.finished(), FINISHED * self.scale)
        self.copies(self.client.submit(PROMPT).id, QUEUED * self.scale)
        with self.site.db.begin() as tx:
            for statement in (USAGE, MODELS):
                tx.run(statement, count=FLEET * self.scale)
            idle = {"state": "idle", "device": "cpu", "gpu_memory_mb": 0, "model": "demo", "notes": [], "unfit": {}}
            for number in range(FLEET * self.scale):
                workers.report(tx, Worker(id=f"worker-{number}", **idle), {}, 3600)
        with self.site.db.connect() as connection:  # as autovacuum would, but in the middle of a measurement
            connection.execute("VACUUM ANALYZE")

    def start(self, job_id):
        with self.site.db.begin() as tx:
            transitions.start(tx, [job_id], "bench", 600)
        return Lease(job_id, 1)

    def finished(self, content=b"clip", segments=0):
        """A job as a worker would leave it, with a poster."""
        lease, bucket = self.start(self.client.submit(PROMPT).id), Bucket(self.site.settings)
        bucket.upload(key := bucket.key(lease.job_id), io.BytesIO(content))
        facts = {"content_type": "video/mp4", "bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        files = [Artifact("output", 0, key, facts), Artifact("poster", 0, key)]
        files += [Artifact("stream", part, key, {"seconds": 2, "longest": 2}) for part in range(segments)]
        with self.site.db.begin() as tx:
            ledger.record(tx, key, lease.job_id, lease.attempt)
            transitions.succeed(tx, lease, files, Metrics(gpu_seconds=1))
        return lease.job_id

    def file(self, name, content):
        (path := self.folder / name).write_bytes(content)
        return path

    def photo(self, megapixels):
        side = round((megapixels * 1e6) ** 0.5)
        Image.effect_noise((1000, 1000), 60).resize((side, side)).convert("RGB").save(path := self.folder / "photo.jpg")
        return path

    def footage(self, seconds):
        frame = av.VideoFrame.from_image(Image.effect_noise((160, 90), 60).resize((1280, 720)).convert("RGB"))
        with av.open(path := self.folder / "footage.mp4", "w") as output:
            stream = output.add_stream("libx264", 24, {"preset": "ultrafast"}, width=1280, height=720)
            for frame.pts in range(24 * seconds):
                output.mux(stream.encode(frame))
            output.mux(stream.encode())
        return path

    def lora(self, mebibytes):
        """Unlike any before it, so that none of its pieces is stored yet."""
        size = mebibytes << 20
        header = json.dumps({"a.lora_A.weight": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
        return self.file("lora.safetensors", len(header).to_bytes(8, "little") + header + os.urandom(2**20) * mebibytes)
