"""Runs real attempts in the test's process, against real servers, with a painter in place of the engine."""

import io

import numpy as np

from farm.models import presets
from farm.server.jobs import artifacts, claim
from farm.server.queue import lanes
from farm.server.services import Services
from farm.server.storage import ledger
from farm.spec.card import Options
from farm.spec.model_config import ModelConfig
from farm.spec.plan import make_plan
from farm_worker.protocol import Ended, Journalled, Loaded, Rendered, Start
from farm_worker.supervisor.attempt.attempt import Attempt
from tests.support.fake_worker import FakeWorker

CARD = presets.demo_card()
DEMO = Loaded(ModelConfig(name="demo", version=1, source=presets.DEMO_SOURCE, options=Options(), card=CARD), CARD)
DAMAGES = ("missing", "cut short", "altered")


class Painter:
    """Plays the engine. Each window is one grey, which follows from the input, or from the window before."""

    def __init__(self, most_parts=None, journal_chunks=0):
        self.attempt = None
        self.painted = []
        self.replays = []
        self._most_parts = most_parts
        self._journal_chunks = journal_chunks

    def __call__(self, command):
        if not isinstance(command, Start):
            return
        plan = make_plan(command.request, CARD)
        self.replays = sorted(command.workspace.replays())
        numbers = [number for number in command.part if number not in command.finished]
        grey = None
        for number in numbers[: self._most_parts]:
            grey = (self._grey_before(command, plan, number, grey) + plan.seed_of(number)) % 256
            self._paint(command, plan, number, grey)
        unfinished = numbers[len(self.painted) :]
        if unfinished:
            self._write_journal(command, unfinished[0])
        self.attempt.deliver(Ended(command.attempt_id, "stopped" if unfinished else "rendered"))

    def _grey_before(self, start, plan, number, last_painted):
        window = plan.window(number)
        if window.opens_shot:
            return int(np.load(start.workspace.decoded_input(window.opening)).mean()) if window.opening else 0
        if number - 1 not in start.finished:
            return last_painted
        with np.load(start.workspace.carry(number - 1)) as carry:
            return int(carry["grey"])

    def _paint(self, start, plan, number, grey):
        shape = (len(plan.window(number).fresh), plan.height, plan.width, 3)
        np.save(start.workspace.frames(number), np.full(shape, grey, np.uint8))
        if len(plan.windows) > 1:
            np.savez(start.workspace.carry(number), grey=grey)
        self.painted.append(number)
        self.attempt.deliver(Rendered(start.attempt_id, number))

    def _write_journal(self, start, number):
        for call in range(self._journal_chunks):
            start.workspace.chunk(number, call).write_bytes(b"the answer to call %d" % call)
            self.attempt.deliver(Journalled(start.attempt_id, number, call, 1))


class AttemptHarness:
    def __init__(self, site, scratch, **settings):
        self.site = site
        self.scratch = scratch
        self.services = Services.connect(site.settings_with(**settings))
        self.worker = FakeWorker(site)
        self.bucket = self.worker.bucket

    def close(self):
        self.services.db.close()

    def claim(self, painter, worker="painter", model=DEMO):
        """An attempt at the next job or part, not yet run."""
        with self.services.db.begin() as tx:
            (lane,) = lanes.open_to(tx, 0)
            (claimed,) = claim.take(tx, claim.Claimant(worker, 0, lease_seconds=60), lane)
        painter.attempt = Attempt(self.services, claimed, model, painter, self.scratch)
        return painter.attempt

    def run(self, most_parts=None, journal_chunks=0):
        """Run one attempt at the next job. Returns its painter."""
        painter = Painter(most_parts, journal_chunks)
        self.claim(painter).run()
        return painter

    def finish(self, job):
        """Run attempts until the job ends. Returns it, and the windows that they rendered."""
        painted = []
        while self.site.client.get(job).status == "queued":
            painted += self.run().painted
        return self.site.client.get(job), painted

    def keys(self, job, role, part=None):
        return [artifact.key for artifact in self.worker.do(artifacts.of, job.id, [role], part)]

    def sweep(self):
        ledger.sweep(self.worker.db, self.bucket, most=10_000)


def damage(bucket, key, how):
    """Spoil an object in one of the ways of `DAMAGES`."""
    if how == "missing":
        bucket.delete(key)
        return
    content = bytearray(b"".join(bucket.read(key)[1]))
    if how == "cut short":
        del content[len(content) // 2 :]
    else:
        content[len(content) // 2] ^= 0xFF
    bucket.upload(key, io.BytesIO(content))
