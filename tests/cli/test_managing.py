"""The commands that operators give about weights, workers and accounts."""

import asyncio
import gzip
import hashlib
import json
import shutil

import pytest

from farm import AsyncClient
from farm.client import weights
from farm.client.session import Session
from farm.models.presets import DEMO_FOLDER
from tests.support.command import run, said
from tests.support.uploads import lora_bytes


@pytest.fixture
def sent(monkeypatch):
    """The pieces that are uploaded."""
    pieces = []
    request = Session.request

    def noting(self, method, path, **options):
        if method == "PUT":
            pieces.append(options["content"])
        return request(self, method, path, **options)

    monkeypatch.setattr(Session, "request", noting)
    return pieces


def test_a_lora_goes_up_in_pieces_and_only_once(api_only, tmp_path, sent, monkeypatch):
    monkeypatch.setattr(weights, "PIECE_BYTES", 300)
    content = lora_bytes(901, 200)
    high = tmp_path / "high.safetensors"
    high.write_bytes(content)
    added = said(api_only, "loras", "add", "cli-ink", "--high", high, "--about", "Ink")
    assert added["experts"] == ["high"]
    assert added["bytes"] == len(content)
    pieces = [content[start : start + 300] for start in range(0, len(content), 300)]
    assert sorted(sent) == sorted(pieces)

    async def again():
        async with AsyncClient(api_only.url, api_only.key) as client:
            return await client._upload_pieces({"file": high}, None)

    assert asyncio.run(again()) == {"file": [hashlib.sha256(piece).hexdigest() for piece in pieces]}
    assert len(sent) == len(pieces)
    run(api_only, "loras", "pin", "cli-ink")
    assert "cli-ink (pinned)" in run(api_only, "loras", "list").stdout
    assert said(api_only, "loras", "unpin", "cli-ink")["pinned"] is False
    run(api_only, "loras", "remove", "cli-ink")
    run(api_only, "loras", "remove", "cli-ink", code=4)


def test_wrong_weights_are_refused_before_a_byte_is_sent(api_only, tmp_path, sent):
    good = tmp_path / "good.safetensors"
    good.write_bytes(lora_bytes(902))
    pointer = tmp_path / "pointer.safetensors"
    pointer.write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in run(api_only, "loras", "add", "x", pointer, code=2).stderr
    assert "either file, or high" in run(api_only, "loras", "add", "x", good, "--low", good, code=2).stderr
    assert "'fps'" in run(api_only, "models", "add", "x", good, "--upload", "--set", "fsp=8", code=2).stderr
    assert "model_index.json" in run(api_only, "models", "add", "x", tmp_path, "--upload", code=2).stderr
    assert sent == []


def test_an_upload_takes_what_a_pipeline_loads_and_leaves_the_rest(api_only, tmp_path, sent):
    folder = shutil.copytree(DEMO_FOLDER, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    linked = lora_bytes(903)
    (tmp_path / "blob").write_bytes(linked)
    (folder / "vae/model.safetensors").symlink_to(tmp_path / "blob")
    (folder / ".cache").mkdir()
    for name in (".cache/token.txt", "copy.safetensors", "vae/model.bin", "vae/._config.json"):
        (folder / name).write_text("left out")
    run(api_only, "models", "add", "cli-up", folder, "--upload", "--set", "about=Mine", "--set", "limits.steps=5")
    assert linked in sent
    assert b"left out" not in sent
    assert "Mine" in run(api_only, "models", "show", "cli-up").stdout
    assert said(api_only, "models", "reload", "cli-up")["name"] == "cli-up"
    run(api_only, "models", "remove", "cli-up")
    run(api_only, "models", "show", "cli-up", code=4)


def test_a_paused_model_shows_in_the_queue(api_only):
    api_only.client.submit("red")
    try:
        assert run(api_only, "models", "pause", "demo").stdout == "Paused demo, with 0 running and 1 queued.\n"
        row = run(api_only, "queue").stdout.splitlines()[1]
        assert row.split()[:3] == ["demo", "0", "1"]
        assert "paused" in row.lower()
    finally:
        assert said(api_only, "models", "resume", "demo")["paused"] is False


def test_a_worker_is_drained_woken_and_profiled(farm, tmp_path):
    [worker] = [worker["id"] for worker in said(farm, "workers", "list")]
    try:
        assert said(farm, "workers", "drain", worker)["status"] == "done"
        assert "drain" in run(farm, "workers", "list").stdout
    finally:
        assert run(farm, "workers", "wake", worker).stdout == f"{worker} takes jobs again.\n"
    assert said(farm, "workers", "preload", worker, "demo")["status"] == "done"
    run(farm, "workers", "sleep", "nobody", code=4)
    trace = tmp_path / "trace.json.gz"
    run(farm, "workers", "profile", worker, "--seconds", 0, "-o", trace)
    assert "traceEvents" in json.loads(gzip.decompress(trace.read_bytes()))


def test_an_account_gets_a_key_and_limits_and_sees_its_usage(farm):
    key = run(farm, "keys", "create", "cli-studio").stdout.strip()
    assert said(farm, "accounts", "set", "cli-studio", "--max-running", 2)["max_running"] == 2
    job = said(farm, "render", "red", "--steps", 1, "--no-wait", FARM_API_KEY=key)
    run(farm, "jobs", "watch", job["id"], FARM_API_KEY=key)
    [row] = run(farm, "usage", FARM_API_KEY=key).stdout.splitlines()[1:]
    assert row.split()[:3] == ["cli-studio", "demo", "1"]
    run(farm, "workers", "list", code=5, FARM_API_KEY=key)


def test_an_invite_is_private_and_never_replaces_another(api_only, tmp_path):
    path = tmp_path / "worker.env"
    options = ["--s3-access-key", "access", "--s3-secret-key", "secret", "-o", path]
    run(api_only, "workers", "invite", "box", "--host", "not a host", *options, code=2)
    made = said(api_only, "workers", "invite", "box", *options)
    try:
        assert "env" not in made
        assert path.stat().st_mode & 0o077 == 0
        assert made["id"] in path.read_text()
        assert "exists" in run(api_only, "workers", "invite", "other", *options, code=1).stderr
        assert [invite["name"] for invite in said(api_only, "workers", "invites")] == ["box"]
    finally:
        run(api_only, "workers", "revoke", made["id"])
    assert said(api_only, "workers", "invites") == []
