"""The engine and the encoder in this process, with no servers around them."""

import hashlib
import itertools

import numpy as np
import structlog
import torch
from safetensors.torch import save_file

from farm.models import presets
from farm.spec.card import Options
from farm.spec.memory_mode import MemoryMode
from farm.spec.model_config import ModelConfig
from farm.spec.plan import make_plan
from farm.spec.request import JobRequest
from farm.spec.resolve import resolve
from farm_worker.calls.job_thread import Finished
from farm_worker.engine.engine import Engine
from farm_worker.media.outputs import Encoder
from farm_worker.protocol import Configure, Journalled, LoraFile, Note, Rendered, Start, Stepped, Stop
from farm_worker.runners.sources.fetch import fetch
from farm_worker.speed.regions import configure_compiler
from farm_worker.workspace import Workspace
from tests.support import clips

configure_compiler(lambda compiling: None)
if not structlog.is_configured():
    # Its own way prints every frame's tensors, which takes seconds.
    renderer = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    structlog.configure(processors=[renderer])


def lora(path, scale=1.0, **more):
    return LoraFile(path, hashlib.sha256(path.read_bytes()).hexdigest(), path.stem, scale, **more)


class EngineHarness:
    """An engine that holds one model, named "model". It journals every call at once."""

    def __init__(self, source, scratch, compile="off", device="cpu", socket=None, split_seconds=0.1, **options):
        self.reports = []
        self.takes = []
        self.scratch = scratch
        self._attempt_numbers = itertools.count()
        settings = Configure(
            device=device,
            gpu=0,
            compile=compile,
            max_batch=16,
            journal_seconds=1e-9,
            socket=socket,
            split_seconds=split_seconds,
        )
        self.engine = Engine(settings, torch.device("cuda:0" if device == "cuda" else "cpu"), self.reports.append)
        self.card = self.load("model", source, **options)

    @property
    def model(self):
        return self.engine.models.loaded["model"]

    @property
    def pipeline(self):
        return self.model.runner.pipeline

    def load(self, name, source, version=1, **options):
        card = presets.demo_card() if source == presets.DEMO_SOURCE else None  # spares it the probe
        config = ModelConfig(name=name, version=version, source=str(source), options=Options(**options), card=card)
        return self.engine.models.load(config, fetch(config, None, self.reports.append)).card

    def start(self, journal=(), opening=None, inputs=None, loras=(), memory_mode=MemoryMode.NONE, **fields):
        """Start a job, whose `priority` is its precedence.

        `journal` is chunk files to resume from. `inputs` are arrays, or dicts of tensors.
        `opening` is one input, as a name and an array.
        """
        inputs = dict([opening] if opening else inputs or {})
        card = self.engine.models.loaded[fields.get("model", "model")].card
        own_inputs = {name: "file_0" for name in inputs if not name.startswith("scenes.")}
        defaults = {"model": "model", "seed": 0, "inputs": own_inputs}
        if card.motion:
            defaults["format"] = "frames"
        request = resolve(JobRequest(**defaults | fields), card)
        attempt_id = str(next(self._attempt_numbers))
        workspace = Workspace(self.scratch / attempt_id)
        _fill(workspace, journal, inputs)
        start = Start(
            attempt_id,
            request,
            memory_mode,
            workspace,
            range(make_plan(request, card).total_windows),
            request.priority,
            tuple(loras),
        )
        self.engine.obey(start)
        self.takes.append(Take(self, start, card))
        return self.takes[-1]

    def turn(self):
        worked = self.engine.turn()
        self.wait_for_writes()
        for take in self.takes:
            take.encode_ready()
        return worked

    def wait_for_writes(self):
        self.engine.writer.submit(lambda: None).result()

    def run_until(self, condition):
        while not condition():
            # The first turn may only free the room that a job waits for.
            worked = self.turn() or self.turn()
            assert worked or condition(), "the engine went idle"

    def render(self, **fields):
        return self.start(**fields).frames()

    def notes(self):
        return [report.text for report in self.reports if isinstance(report, Note)]


def _fill(workspace, journal, inputs):
    workspace.path.mkdir(parents=True)
    for chunk in journal:
        first_call = int(chunk.stem.rpartition("-")[2])
        workspace.replay(first_call).write_bytes(chunk.read_bytes())
    for name, value in inputs.items():
        if isinstance(value, dict):
            save_file(value, workspace.tensors(name))
        else:
            np.save(workspace.decoded_input(name), value)


class Take:
    """One job in the harness."""

    def __init__(self, harness, start, card):
        self.harness = harness
        self.start = start
        self.task = harness.engine.jobs[start.attempt_id].task
        self.encoder = Encoder(start.request, make_plan(start.request, card), start.workspace)
        self._reports_read = len(harness.reports)

    def reports(self, kind):
        return [report for report in self.harness.reports if self._is_own(report, kind)]

    def encode_ready(self):
        fresh = self.harness.reports[self._reports_read :]
        self._reports_read += len(fresh)
        for report in fresh:
            if self._is_own(report, Rendered):
                self.encoder.encode(report.window)

    def finish(self):
        """Run it to its end, and return the error that ended it, if any."""
        self.harness.run_until(lambda: isinstance(self.task.state, Finished))
        self.harness.engine.retire_ended_jobs()
        self.harness.wait_for_writes()
        return self.task.state.error

    def stop(self):
        self.harness.engine.obey(Stop(self.start.attempt_id))
        return self.finish()

    def file(self):
        if error := self.finish():
            raise error
        return self.encoder.assemble(0)[0]

    def frames(self):
        return clips.decode(self.file().read_bytes())

    def chunks(self):
        return [self.start.workspace.chunk(report.window, report.first_call) for report in self.reports(Journalled)]

    def progress(self):
        return [report.progress for report in self.reports(Stepped)]

    def metrics(self):
        return self.reports(Stepped)[-1].metrics

    def _is_own(self, report, kind):
        return isinstance(report, kind) and report.attempt_id == self.start.attempt_id
