"""Runs real attempts with a real engine, both in the test's process."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

from farm.server.jobs import claim
from farm.server.models import registry
from farm.server.queue import lanes
from farm.spec.card import NewModel, Options
from farm_worker.protocol import Ended, JobReport, Rendered, Start
from farm_worker.runners.sources.fetch import fetch
from farm_worker.supervisor.attempt.attempt import Attempt
from tests.support.engine_harness import EngineHarness


class Renderer:
    """A worker of one model, which it adds to the farm of an `AttemptHarness` unless that has it."""

    def __init__(self, harness, name, source, **options):
        self.rendered = []
        """The windows that the engine has handed over."""
        self._harness = harness
        self._engine = EngineHarness(source, harness.scratch, **options)
        with harness.site.db.begin() as tx:
            if name not in [config.name for config in registry.configs(tx)]:
                registry.add(tx, NewModel(name=name, source=str(source), options=Options(**options)))
                registry.publish_card(tx, registry.get(tx, name), self._engine.card)
            config = registry.get(tx, name)
        self._model = self._engine.engine.models.load(config, fetch(config, None, print))

    def claim(self, worker="renderer"):
        with self._harness.site.db.begin() as tx:
            (lane,) = [lane for lane in lanes.open_to(tx, 0) if lane.model == self._model.config.name]
            (claimed,) = claim.take(tx, claim.Claimant(worker, 0, lease_seconds=60), lane)
        return claimed

    def run(self, claimed=None, stop_after=None):
        """Run one attempt. It is stopped once the engine has rendered the window `stop_after`."""
        commands = SimpleQueue()
        attempt = Attempt(
            self._harness.services, claimed or self.claim(), self._model, commands.put, self._harness.scratch
        )
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(attempt.run)
            if isinstance(start := commands.get(), Start):
                self._render(attempt, start, stop_after)
            return running.result()

    def finish(self, job):
        """Run attempts until the job ends. Returns it, and the windows that they rendered."""
        client = self._harness.site.client
        before = len(self.rendered)
        while client.get(job).status == "queued":
            self.run()
        return client.get(job), self.rendered[before:]

    def _render(self, attempt, start, stop_after):
        self._engine.engine.obey(start)
        while True:
            self._engine.turn()
            while self._engine.reports:
                report = self._engine.reports.pop(0)
                if isinstance(report, JobReport):
                    attempt.deliver(report)
                if isinstance(report, Rendered):
                    self.rendered.append(report.window)
                    if report.window == stop_after:
                        self._engine.engine.jobs[start.attempt_id].stop()
                if isinstance(report, Ended):
                    return
