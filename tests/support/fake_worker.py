"""Plays a worker's part in the database, with no engine."""

import copy
import io
from datetime import timedelta

from farm.server.accounts import accounts, keys
from farm.server.jobs import transitions
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.submit import Intake
from farm.server.outbound.policy import Policy
from farm.server.queue import claim, lanes
from farm.server.storage import ledger
from farm.server.storage.bucket import Bucket
from farm.spec.admin import AccountLimits
from farm.spec.job import Metrics
from farm.spec.request import JobRequest
from farm_worker.supervisor.dispatch import turn

FACTS = {"content_type": "video/mp4", "bytes": 4, "sha256": "0" * 64, "width": 128, "height": 128}


class FakeWorker:
    def __init__(self, site):
        self.db, self.bucket = site.db, Bucket(site.settings)
        self.caller = self.do(keys.authenticate, site.key)

    def do(self, change, *args, **kwargs):
        with self.db.begin() as tx:
            return change(tx, *args, **kwargs)

    def submit(self, retention=None, **fields):
        intake = Intake(Policy(["127.0.0.1"]), None, retention and timedelta(seconds=retention))
        return self.do(intake.submit, self.caller, [JobRequest(prompt="red", **fields)], None)[0]["id"]

    def claim(self, lease_seconds=60, model="demo", gpu_mb=0):
        """The model's job whose turn it is."""
        with self.db.begin() as tx:
            for lane in sorted((lane for lane in lanes.open_to(tx, gpu_mb) if lane.model == model), key=turn):
                return claim.take(tx, claim.Claimant("clerk", gpu_mb, lease_seconds), lane)[0].lease
        return None

    def account(self, name, **limits):
        """A clerk that submits for another account."""
        other, issued = copy.copy(self), self.do(keys.issue, name, False)
        self.do(accounts.set_limits, name, AccountLimits(**limits))
        other.caller, other.key = self.do(keys.authenticate, issued.key), issued.key
        return other

    def upload(self, lease, role, part=0, facts=FACTS):
        key = self.bucket.key("jobs", lease.job_id, lease.attempt, role, part)
        self.do(ledger.record, key, lease.job_id, lease.attempt)
        self.bucket.upload(key, io.BytesIO(b"clip"))
        return Artifact(role, part, key, facts)

    def finish(self, lease=None, gpu_seconds=0):
        lease = lease or self.claim()
        self.do(transitions.succeed, lease, [output := self.upload(lease, "output")], Metrics(gpu_seconds=gpu_seconds))
        return output.key
