"""What the supervisor does around a load: refusing before the download, and passing verdicts on."""

import json
import shutil
import threading
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from farm.host import packages, ram
from farm.models.presets import DEMO_FOLDER
from farm.server.models import registry
from farm.server.services import Services
from farm.spec.card import Memory
from farm.spec.verdicts import Verdict
from farm_worker.protocol import Hello, Loaded, LoadFailed, Verified
from farm_worker.supervisor import engine_client
from farm_worker.supervisor.health.models import ModelHealth
from farm_worker.supervisor.model_fetcher import Fetched
from tests.support.fetching import model_config
from tests.support.hub import hub_in_use


class Worker:
    """The supervisor's side, with a list in place of the engine's process."""

    def __init__(self, site, monkeypatch):
        self.sent = []
        monkeypatch.setattr(engine_client, "EngineProcess", lambda *_: SimpleNamespace(send=self.sent.append))
        self._events = SimpleQueue()
        self.health = ModelHealth(wait_seconds=1000)
        self.engine = engine_client.EngineClient(Services.connect(site.settings), None, self._events.put, self.health)
        self.engine.on_report(Hello("cpu", 0))

    def fetch(self, config):
        self.engine.load(config, preempting=False)
        while self.engine.loading:
            event = self._events.get(timeout=90)
            self.engine.on_report(event)
            if isinstance(event, Fetched | LoadFailed):
                break

    def finish_all_fetches(self):
        for thread in threading.enumerate():
            if thread.name == "model-fetch":
                thread.join(90)
        while not self._events.empty():
            self.engine.on_report(self._events.get())

    def cause(self):
        return self.health.troubles()["model"].cause


@pytest.fixture
def worker(api_only, monkeypatch):
    return Worker(api_only, monkeypatch)


@pytest.fixture
def hub(tmp_path):
    with hub_in_use(tmp_path / "huggingface") as mock:
        yield mock


def test_a_verdict_of_one_worker_reaches_the_next_with_its_load(api_only, worker, monkeypatch):
    with api_only.db.begin() as tx:
        demo = registry.get(tx, "demo")
    found = {"gpu": "cpu", "libraries": "torch", "part": "vae", "quality": "fast", "checks": [], "seconds": 1}
    verdict = Verdict(revision=demo.card.revision, key="shared", **found)
    worker.fetch(demo)
    worker.engine.send_load()
    worker.engine.on_report(Loaded(demo, demo.card))
    worker.engine.on_report(Verified("demo", verdict))

    other = Worker(api_only, monkeypatch)
    other.fetch(demo)
    other.engine.send_load()
    assert [load.verdicts for load in worker.sent + other.sent] == [(), (verdict,)]
    api_only.sql("DELETE FROM verdicts RETURNING key")


def test_a_download_that_a_new_version_replaces_is_no_trouble_of_the_models(worker, hub):
    hub.trouble = "silence"
    worker.engine.load(model_config("owner/wrong-model"), preempting=False)
    corrected = model_config(DEMO_FOLDER).model_copy(update={"version": 2})
    worker.engine.load(corrected, preempting=False)
    worker.finish_all_fetches()
    assert worker.health.troubles() == {}
    assert worker.engine.can_send_load()


def test_a_preset_that_cant_be_held_is_refused_with_no_download(worker, hub):
    worker.fetch(model_config("owner/model", download_gb=2e6, memory=Memory(weights_gb=1e6, largest_part_gb=1)))
    assert "GB of RAM" in worker.cause()
    assert hub.requests == []


def test_options_that_need_a_missing_package_are_refused_with_no_download(worker, hub, monkeypatch):
    monkeypatch.setattr(packages, "find_spec", lambda module: None)
    worker.fetch(model_config("owner/model", quantization={"transformer": {"name": "BitsAndBytesConfig"}}))
    assert "pip install bitsandbytes" in worker.cause()
    assert hub.requests == []


@pytest.mark.slow
def test_a_download_stops_once_its_size_shows_that_it_cant_be_held(worker, hub, monkeypatch):
    monkeypatch.setattr(ram, "total_bytes", lambda: 100_000)
    hub.push("owner/model", DEMO_FOLDER)
    hub.trouble = "stall"
    worker.fetch(model_config("owner/model"))
    assert "GB of RAM" in worker.cause()


@pytest.mark.slow
@pytest.mark.skipif(not packages.find_missing(["Qwen2VLProcessor"]), reason="torchvision is installed")
def test_an_index_that_needs_a_missing_package_is_all_that_is_downloaded(worker, hub, tmp_path):
    folder = shutil.copytree(DEMO_FOLDER, tmp_path / "model")
    index = json.loads((folder / "model_index.json").read_text())
    index["tokenizer"] = ["transformers", "Qwen2VLProcessor"]
    (folder / "model_index.json").write_text(json.dumps(index))
    hub.push("owner/model", folder)
    worker.fetch(model_config("owner/model"))
    assert "needs torchvision" in worker.cause()
    assert hub.served == ["model_index.json"]
