"""The engine and the encoder in this process, with no servers around them."""

import hashlib
import itertools

import numpy as np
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
from farm_worker.protocol import Configure, Journalled, LoraFile, Note, Rendered, Start, Stepped, Stop, Workspace
from farm_worker.speed.regions import configure_compiler
from tests.support import clips

configure_compiler(lambda compiling: None)


def lora(path, scale=1.0, **more):
    return LoraFile(path, hashlib.sha256(path.read_bytes()).hexdigest(), path.stem, scale, **more)


class EngineHarness:
    def __init__(self, source, scratch, compile="off", device="cpu", **options):
        self.reports, self.takes, self.scratch, self._tickets = [], [], scratch, map(str, itertools.count())
        config = Configure(device, 0, compile, 16, journal_seconds=1e-9)
        self.engine = Engine(config, torch.device("cuda:0" if device == "cuda" else "cpu"), self.reports.append)
        self.card = self.load("model", source, **options)

    @property
    def resident(self):
        return self.engine.shelf.residents["model"]

    @property
    def pipeline(self):
        return self.resident.variants[0].pipeline

    def load(self, name, source, version=1, **options):
        card = presets.demo_card() if source == presets.DEMO_SOURCE and not options else None
        entry = ModelConfig(name=name, version=version, source=str(source), options=Options(**options), card=card)
        return self.engine.shelf.load(entry, None).card

    def start(self, journal=(), opening=None, inputs=None, loras=(), memory_mode=MemoryMode.NONE, **fields):
        """`journal`: chunk files to resume from. `inputs`: arrays, or dicts of tensors. `opening`: one, as a pair."""
        inputs = dict([opening] if opening else inputs or {})
        card = self.engine.shelf.residents[fields.setdefault("model", "model")].card
        kind = {"format": "frames"} if card.motion else {}
        request = resolve(JobRequest(**{"seed": 0, "inputs": dict.fromkeys(inputs, "file_0"), **kind, **fields}), card)
        workspace = Workspace(self.scratch / (attempt_id := next(self._tickets)))
        workspace.path.mkdir(parents=True)
        for chunk in journal:
            workspace.replay(int(chunk.stem.rpartition("-")[2])).write_bytes(chunk.read_bytes())
        for name, value in inputs.items():
            if isinstance(value, dict):
                save_file(value, workspace.tensors(name))
            else:
                np.save(workspace.opening(name), value)
        self.engine.obey(start := Start(attempt_id, request, memory_mode, workspace, 0, request.priority, tuple(loras)))
        self.takes.append(take := Take(self, start, card))
        return take

    def turn(self):
        worked = self.engine.turn()
        self.engine.writer.submit(int).result()
        for take in self.takes:
            take.encode_ready()
        return worked

    def run_until(self, condition):
        while not condition():
            assert self.turn() or self.turn(), "the engine went idle"

    def render(self, **fields):
        return self.start(**fields).frames()

    def notes(self):
        return [report.text for report in self.reports if isinstance(report, Note)]


class Take:
    def __init__(self, engine_harness, start, card):
        self.engine_harness, self.start, self.task = (
            engine_harness,
            start,
            engine_harness.engine.jobs[start.attempt_id].task,
        )
        self.encoder = Encoder(start.request, make_plan(start.request, card), start.workspace)
        self._read = len(engine_harness.reports)

    def reports(self, kind):
        return [
            report
            for report in self.engine_harness.reports
            if isinstance(report, kind) and report.attempt_id == self.start.attempt_id
        ]

    def encode_ready(self):
        fresh, self._read = self.engine_harness.reports[self._read :], len(self.engine_harness.reports)
        for report in fresh:
            if isinstance(report, Rendered) and report.attempt_id == self.start.attempt_id:
                self.encoder.encode(report.part)

    def finish(self):
        """The error that ended it, if any."""
        self.engine_harness.run_until(lambda: isinstance(self.task.state, Finished))
        if self.start.attempt_id in self.engine_harness.engine.jobs:
            self.engine_harness.engine._retire()
            self.engine_harness.engine.writer.submit(int).result()
        return self.task.state.error

    def stop(self):
        self.engine_harness.engine.obey(Stop(self.start.attempt_id))
        return self.finish()

    def file(self):
        if error := self.finish():
            raise error
        return self.encoder.assemble(0)[0]

    def frames(self):
        return clips.decode(self.file().read_bytes())

    def chunks(self):
        return [self.start.workspace.chunk(report.part, report.first_call) for report in self.reports(Journalled)]

    def progress(self):
        return [report.progress for report in self.reports(Stepped)]

    def metrics(self):
        return self.reports(Stepped)[-1].metrics
