"""Downloads from a Hub that is well, away or slow, and whose fault each failure is."""

import errno
import json
import os
import subprocess
import sys

import filelock
import psutil
import pytest
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import save_file

from farm.spec.errors import Unavailable
from farm_worker.blame import is_lasting
from farm_worker.runners.sources import downloader, hub_cache
from farm_worker.runners.sources import hub as hub_source
from farm_worker.runners.sources.download_messages import HubRequest
from farm_worker.runners.sources.fetch import fetch
from farm_worker.runners.sources.selection import WholePipeline
from tests.support.fetching import failure, fetched, model_config
from tests.support.harness import until

pytestmark = pytest.mark.slow

MODEL = "owner/model"
WEIGHTS = "diffusion_pytorch_model.safetensors"


def partial_files():
    return list(hub_cache.root().rglob("*.incomplete"))


def use_as_broken_proxy(hub, monkeypatch):
    hub.trouble = 502
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("http:", "https:"))
    for name in ("HTTPS_PROXY", "https_proxy"):
        monkeypatch.setenv(name, hub.url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name)


def test_a_model_comes_once_the_hub_is_back(hub, folder, monkeypatch):
    commit = hub.push(MODEL, folder)
    for trouble, cause in ((503, "answers 503"), (429, "answers 429"), ("silence", "no answer from the Hub")):
        hub.trouble = trouble
        with monkeypatch.context() as patch:
            if trouble == "silence":
                patch.setattr(hub_source, "ANSWER_SECONDS", 0.2)
            error = failure(MODEL)
        assert not is_lasting(error)
        assert cause in error.message

    hub.trouble = None
    reports = []
    assert fetch(model_config(MODEL), None, reports.append).revision == commit
    assert all(report.done_bytes <= report.total_bytes for report in reports)


def test_an_unreachable_hub_is_waited_for(hub):
    hub.stop()
    error = failure(MODEL)
    assert not is_lasting(error)
    assert "ConnectError" in error.message


def test_a_cached_model_that_has_loaded_before_asks_the_hub_nothing(hub, folder):
    (folder / "farm.json").unlink()  # diffusers wouldn't download it
    commit = hub.push(MODEL, folder)
    DiffusionPipeline.download(MODEL)
    hub.requests.clear()
    assert fetched(MODEL, loaded_at=commit).revision == commit
    assert fetched(MODEL, revision=commit).revision == commit
    assert hub.requests == []


def test_a_cached_model_needs_no_answer_even_at_its_first_load(hub, folder, monkeypatch):
    commit = hub.push(MODEL, folder)
    fetched(MODEL)
    hub.trouble = "silence"
    with monkeypatch.context() as patch:
        patch.setattr(hub_source, "ANSWER_SECONDS_IF_CACHED", 0.2)
        assert fetched(MODEL).revision == commit
    use_as_broken_proxy(hub, monkeypatch)
    assert fetched(MODEL).revision == commit


def test_a_cached_file_that_is_gone_or_cut_short_is_downloaded_again(hub, folder):
    commit = hub.push(MODEL, folder)
    cached = fetched(MODEL).parts
    (cached / "vae" / WEIGHTS).resolve().unlink()
    (cached / "transformer" / WEIGHTS).write_bytes(b"cut")
    hub.served.clear()
    fetched(MODEL, loaded_at=commit)
    assert sorted(hub.served) == [f"transformer/{WEIGHTS}", f"vae/{WEIGHTS}"]


@pytest.mark.parametrize("trouble", ["stall", "trickle", "xet_stall"])
def test_a_download_that_gets_nowhere_is_given_up_and_leaves_nothing(hub, folder, monkeypatch, trouble):
    hub.push(MODEL, folder)
    hub.trouble = trouble
    monkeypatch.setattr(hub_source, "STALL_SECONDS", 1.5)
    children = psutil.Process().children()
    error = failure(MODEL)
    assert not is_lasting(error)
    assert "stalled" in error.message
    assert partial_files() == []
    assert psutil.Process().children() == children


@pytest.mark.parametrize("trouble", ["stall", "xet_stall"])
def test_a_download_can_be_abandoned(hub, folder, trouble):
    hub.push(MODEL, folder)
    hub.trouble = trouble
    with pytest.raises(Unavailable, match="abandoned"):
        fetch(model_config(MODEL), None, lambda report: None, is_abandoned=hub.holding.is_set)
    assert partial_files() == []


def test_a_download_ends_with_its_worker_and_needs_no_torch(hub, folder):
    hub.push(MODEL, folder)
    hub.trouble = "stall"
    program = f"import sys; sys.modules['torch'] = None\nfrom tests.support.fetching import fetched\nfetched('{MODEL}')"
    with subprocess.Popen([sys.executable, "-c", program]) as worker:
        try:
            assert hub.holding.wait(60)
            (download,) = psutil.Process(worker.pid).children()
        finally:
            worker.kill()
    until(lambda: not download.is_running() or download.status() == psutil.STATUS_ZOMBIE)


def test_partial_files_are_removed_unless_a_download_may_be_writing_them(hub, folder):
    commit = hub.push(MODEL, folder)
    fetched(MODEL)
    blobs = hub_cache.repository_folder("owner/other") / "blobs"
    blobs.mkdir(parents=True)
    left = blobs / "left.1234abcd.incomplete"
    locked = blobs / "locked.1234abcd.incomplete"
    fresh = blobs / "fresh.1234abcd.incomplete"
    for file in (left, locked, fresh):
        file.touch()
    for file in (left, locked):
        os.utime(file, (0, 0))
    with filelock.FileLock(hub_cache.root() / ".locks/models--owner--other/locked.lock"):
        fetched(MODEL, loaded_at=commit)
    assert set(partial_files()) == {locked, fresh}


def test_a_model_that_the_disk_cannot_hold_is_waited_for_and_not_begun(hub, folder, monkeypatch):
    hub.push(MODEL, folder)
    listing = hub._listing

    def with_huge_weights(verb, repository, commit):
        answer = listing(verb, repository, commit)
        if verb != "tree":
            for file in answer["siblings"]:
                if file["rfilename"].endswith(WEIGHTS):
                    file["size"] = 10**18
        return answer

    monkeypatch.setattr(hub, "_listing", with_huge_weights)
    error = failure(MODEL)
    assert not is_lasting(error)
    assert "point HF_HOME at a larger disk" in error.message
    assert hub.served == ["model_index.json"]


@pytest.mark.parametrize(
    "cause", [OSError(errno.ENOSPC, "No space left"), RuntimeError("Data error: No space left on device (os error 28)")]
)
def test_a_disk_that_fills_during_a_download_is_waited_for(cause):
    error = downloader.explain(cause, HubRequest(MODEL, "main", WholePipeline(None), was_loaded_before=False))
    assert not is_lasting(error)
    assert "disk filled" in error.message


def test_only_one_variant_of_each_component_is_downloaded(hub, tmp_path):
    folder = tmp_path / "model"
    for component in ("unet", "vae", "unused"):
        (folder / component).mkdir(parents=True)
        (folder / component / "config.json").write_text(json.dumps({"name": component}))
    names = ["whole", "unet/model", "unet/model.fp16", "unet/other", "vae/model", "unused/model"]
    for name in names:
        save_file({name: torch.ones(1)}, folder / f"{name}.safetensors")
    (folder / "model_index.json").write_text(json.dumps({"unet": ["diffusers", "A"], "vae": ["diffusers", "B"]}))
    hub.push(MODEL, folder)
    fetched(MODEL, variant="fp16")
    weights = [name for name in hub.served if not name.endswith(".json")]
    assert sorted(weights) == ["unet/model.fp16.safetensors", "vae/model.safetensors"]


@pytest.mark.parametrize(
    ("source", "settings", "cause", "lasting"),
    [
        ("owner/gated", {}, "owner/gated is gated. Accept its terms", False),
        ("owner/open/lone.safetensors", {"config": "owner/gated"}, "owner/gated is gated", False),
        ("owner/private", {"loaded_at": "1" * 40}, "Give it HF_TOKEN", False),
        ("owner/absent", {}, "The Hub has no owner/absent", True),
        ("owner/open", {"revision": "v2"}, "owner/open has no such revision", True),
        ("owner/open/absent.safetensors", {}, "no such file", True),
        ("owner/open/style.safetensors", {}, "is a LoRA, not a model", True),
        ("owner/no-index", {}, "not a diffusers pipeline", True),
    ],
)
def test_a_failure_names_its_remedy_and_lasts_only_if_it_cannot_mend(hub, tmp_path, source, settings, cause, lasting):
    folder = tmp_path / "model"
    folder.mkdir()
    save_file({"to_q.weight": torch.ones(1)}, folder / "lone.safetensors")
    save_file({"to_q.lora_A.weight": torch.ones(1)}, folder / "style.safetensors")
    hub.push("owner/no-index", folder)
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "FluxPipeline"}))
    hub.push("owner/open", folder)
    hub.push("owner/gated", folder)
    hub.gated.add("owner/gated")
    error = failure(source, **settings)
    assert cause in error.message
    assert is_lasting(error) == lasting
