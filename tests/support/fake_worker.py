"""Plays a worker's part in the database, with no engine."""

import copy
import io
from datetime import timedelta

from farm.server.accounts import accounts, keys
from farm.server.jobs import claim, transitions
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.submit import Intake
from farm.server.outbound.policy import Policy
from farm.server.queue import lanes
from farm.server.storage import ledger
from farm.server.storage.bucket import Bucket
from farm.spec.admin import AccountLimits
from farm.spec.job import Metrics
from farm.spec.request import JobRequest
from farm_worker.supervisor.scheduler.fair_share import FairShare
from farm_worker.supervisor.scheduler.policy import in_order

FACTS = {"content_type": "video/mp4", "bytes": 4, "sha256": "0" * 64, "width": 128, "height": 128}
WORKER_ID = "fake-worker"


class FakeWorker:
    def __init__(self, site):
        self.db = site.db
        self.bucket = Bucket(site.settings)
        self.caller = self.do(keys.authenticate, site.key)

    def do(self, change, *args, **kwargs):
        with self.db.begin() as tx:
            return change(tx, *args, **kwargs)

    def submit(self, retention=None, **fields):
        intake = Intake(Policy(["127.0.0.1"]), None, retention and timedelta(seconds=retention))
        return self.do(intake.submit, self.caller, [JobRequest(prompt="red", **fields)], None)[0].id

    def claim(self, lease_seconds=60, model="demo", gpu_mb=0, worker=WORKER_ID):
        """The model's job, or part of one, whose turn it is."""
        with self.db.begin() as tx:
            of_model = [lane for lane in lanes.open_to(tx, gpu_mb) if lane.model == model]
            for lane in in_order(of_model, FairShare(turn_seconds=10)):
                return claim.take(tx, claim.Claimant(worker, gpu_mb, lease_seconds), lane)[0].lease
        return None

    def stack(self, most, worker=WORKER_ID):
        """Claim jobs or parts from the only lane, as a worker does that has room in its batch."""
        with self.db.begin() as tx:
            (lane,) = lanes.open_to(tx, 0)
            return [taken.lease for taken in claim.take(tx, claim.Claimant(worker, 0, 60), lane, lane.shape, most)]

    def account(self, name, **limits):
        """A fake worker that submits for another account."""
        other = copy.copy(self)
        issued = self.do(keys.issue, name, admin=False)
        self.do(accounts.set_limits, name, AccountLimits(**limits))
        other.caller = self.do(keys.authenticate, issued.key)
        other.key = issued.key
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
