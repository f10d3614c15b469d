"""LoRAs and uploaded models, from the upload to a worker's disk and on to the sweep."""

import hashlib
import io
import pickle
import shutil

import pytest

from farm.models import presets
from farm.server.jobs.lease import Lease
from farm.server.models import registry
from farm.server.services import Services
from farm.server.storage import ledger
from farm.spec.errors import Conflict
from farm.spec.request import JobRequest
from farm_worker.supervisor.weights import fetch_weights
from tests.support.attempts import DAMAGES, damage
from tests.support.fake_worker import FakeWorker
from tests.support.uploads import add_lora, add_model, lora_bytes, send

FOLDER = {"model_index.json": b"{}", "unet/model.safetensors": lora_bytes(0), "tokenizer/merges.txt": b""}


@pytest.fixture
def store(api_only):
    """The API with a model `lone` and a model `pair`, whose cards take LoRAs, and at the end nothing uploaded."""
    for name, kind in {"lone": "single", "pair": "experts"}.items():
        api_only.add_model(name, "/absent")
        with api_only.db.begin() as tx:
            registry.publish_card(tx, registry.get(tx, name), card_for(kind))
    services = Services.connect(api_only.settings)
    yield services
    fetch_weights.keep_only([])
    with api_only.db.begin() as tx:
        tx.run("DELETE FROM jobs; DELETE FROM loras; DELETE FROM models WHERE NOT preset")
    assert swept(services) == 0
    services.db.close()


def card_for(kind):
    return presets.demo_card().model_copy(update={"loras": kind})


def swept(services):
    """How many pieces and manifests a sweep leaves, once their day of grace is over."""
    with services.db.begin() as tx:
        tx.run("UPDATE objects SET sweep_at = now() WHERE key LIKE '%%/weights/%%'")
    for _ in range(2):  # a manifest goes, and then its pieces
        ledger.sweep(services.db, services.bucket, most=1000)
    with services.db.begin() as tx:
        return tx.one(dict, "SELECT count(*) AS n FROM objects WHERE key LIKE '%%/weights/%%'")["n"]


def started_with(api_only, services, job, kind="single"):
    """What the engine would be given, with each file's bytes."""
    with api_only.db.begin() as tx:
        tx.run("UPDATE jobs SET status = 'running', lease_until = now() + '1 h' WHERE id = %(id)s", id=job.id)
    with fetch_weights.lora_files(services, Lease(job.id, 0), JobRequest(**job.request), card_for(kind)) as files:
        return [(file.name, file.scale, file.expert, file.pinned, file.path.read_bytes()) for file in files]


def test_a_job_keeps_the_lora_that_it_was_submitted_with(api_only, store):
    add_lora(api_only, "ink", file=lora_bytes(1))
    first = api_only.client.submit("a", model="lone", loras=[{"name": "ink", "scale": 0.5}])
    add_lora(api_only, "ink", file=lora_bytes(2))
    second = api_only.client.submit("a", model="lone", loras=[{"name": "ink"}])
    api_only.client.cancel(second)
    assert api_only.http.delete("/v1/loras/ink").status_code == 204
    assert api_only.http.get("/v1/loras").json() == {"data": []}
    retried = api_only.client.retry(second)
    assert swept(store) > 0
    assert started_with(api_only, store, first) == [("ink", 0.5, None, False, lora_bytes(1))]
    assert started_with(api_only, store, retried) == [("ink", 1, None, False, lora_bytes(2))]


def test_each_file_of_a_pair_goes_to_its_expert(api_only, store):
    shown = add_lora(api_only, "fast", high=lora_bytes(1), low=lora_bytes(2)).json()
    assert (shown["experts"], shown["bytes"]) == (["high", "low"], 2 * len(lora_bytes(1)))
    assert api_only.http.post("/v1/loras/fast/pin").json()["pinned"]
    job = api_only.client.submit("a", model="pair", loras=[{"name": "fast"}])
    expected = [("fast", 1, "high", True, lora_bytes(1)), ("fast", 1, "low", True, lora_bytes(2))]
    assert started_with(api_only, store, job, "experts") == expected


def test_a_lora_that_does_not_fit_the_model_is_refused(api_only, store):
    add_lora(api_only, "ink", file=lora_bytes(1))
    add_lora(api_only, "detail", low=lora_bytes(1))
    cases = {("pair", "ink"): "--high", ("lone", "detail"): "single denoiser", ("lone", "inc"): "Did you mean 'ink'?"}
    for (model, name), words in cases.items():
        error = api_only.http.post("/v1/jobs", json={"prompt": "a", "model": model, "loras": [{"name": name}]}).json()
        assert error["error"]["param"] == "loras.0.name"
        assert words in error["error"]["message"]


NOT_LORAS = {
    "pickle": pickle.dumps({"lora": 1}),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "web page": b"<!doctype html><title>Sign in</title>",
    "cut short": lora_bytes(1)[:-4],
    "damaged": lora_bytes(1).replace(b"[64]", b"[65]"),
    "as a model": lora_bytes(1).replace(b"lora", b"conv"),
}


@pytest.mark.parametrize("words", NOT_LORAS)
def test_a_file_that_is_no_lora_is_refused_with_the_cause(api_only, store, words):
    reply = add_lora(api_only, "ink", file=NOT_LORAS[words])
    assert reply.status_code == 422
    assert words in reply.json()["error"]["message"]


def test_a_header_may_span_pieces_and_a_piece_is_stored_once(api_only, store):
    assert add_lora(api_only, "ink", piece_bytes=50, file=lora_bytes(1)).status_code == 201
    count = swept(store)
    add_lora(api_only, "twin", piece_bytes=50, file=lora_bytes(1))
    api_only.http.delete("/v1/loras/ink")
    assert swept(store) == count


def test_a_piece_must_match_its_hash_and_be_there(api_only, store):
    sha256 = hashlib.sha256(b"right").hexdigest()
    assert api_only.http.put(f"/v1/weights/{sha256}", content=b"wrong").status_code == 422
    assert api_only.http.post("/v1/loras", json={"name": "ink", "file": [sha256]}).status_code == 409


def test_only_admins_change_weights(api_only):
    key = api_only.http.post("/v1/keys", json={"name": "artist"}).json()["key"]
    user = {"Authorization": f"Bearer {key}"}
    routes = ["POST loras", "DELETE loras/a", "POST loras/a/pin", "POST loras/a/unpin", "POST weights/missing"]
    routes += [f"PUT weights/{'0' * 64}", "POST models/uploaded", "POST models/sdxl/reload", "DELETE models/sdxl"]
    for method, path in map(str.split, routes):
        assert api_only.http.request(method, f"/v1/{path}", headers=user).status_code == 403
    assert api_only.http.get("/v1/loras", headers=user).status_code == 200


def fetched(api_only, services, name):
    with api_only.db.begin() as tx:
        entry = registry.get(tx, name)
    return fetch_weights.fetch_model(services, entry)


def test_an_uploaded_folder_or_checkpoint_arrives_as_it_left(api_only, store):
    assert add_model(api_only, "folder", FOLDER).status_code == 201
    assert add_model(api_only, "single", {"tuned.safetensors": lora_bytes(3)}).status_code == 201
    swept(store)
    folder = fetched(api_only, store, "folder")
    assert {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()} == FOLDER
    assert fetched(api_only, store, "single").read_bytes() == lora_bytes(3)
    assert fetched(api_only, store, "lone") is None


@pytest.mark.parametrize(
    "path", ["../a.json", "/a.json", "a//b.json", "unet/model.bin", "pipeline.py", "model_index.json/a.json"]
)
def test_an_upload_names_only_loadable_files_inside_its_folder(api_only, path):
    reply = api_only.http.post("/v1/models/uploaded", json={"name": "m", "files": {"model_index.json": [], path: []}})
    assert reply.status_code == 422


def test_a_pair_of_experts_is_uploaded_together_though_they_have_one_name(api_only, store, tmp_path):
    for expert in ("high", "low"):
        (tmp_path / expert).mkdir()
        (tmp_path / expert / "wan.gguf").write_bytes(b"GGUF" + expert.encode())
    api_only.client.upload_model("pair", tmp_path / "high/wan.gguf", low_noise=str(tmp_path / "low/wan.gguf"))
    high = fetched(api_only, store, "pair")
    assert high.read_bytes() == b"GGUFhigh"
    assert (high.parent / "low_noise/wan.gguf").read_bytes() == b"GGUFlow"
    assert add_model(api_only, "two", {"a.gguf": b"GGUF", "b.gguf": b"GGUF"}).status_code == 422
    assert "not a GGUF file" in add_model(api_only, "page", {"a.gguf": b"<html>"}).text


def test_weights_damaged_in_the_bucket_are_not_loaded_and_a_new_upload_mends_them(api_only, store):
    files = {"tuned.safetensors": lora_bytes(4)}
    add_model(api_only, "single", files)
    (row,) = api_only.sql("SELECT key FROM objects WHERE sha256 = %(it)s", it=send(api_only, lora_bytes(4), 300)[1])
    store.bucket.upload(row["key"], io.BytesIO(bytes(300)))
    with pytest.raises(Conflict, match="damaged"):
        fetched(api_only, store, "single")
    add_model(api_only, "single", files)
    assert fetched(api_only, store, "single").read_bytes() == lora_bytes(4)


def weights_keys(api_only):
    return [row["key"] for row in api_only.sql("SELECT key FROM objects WHERE key LIKE '%%/weights/%%'")]


@pytest.mark.parametrize("how", DAMAGES)
def test_adding_a_lora_again_mends_it_even_for_jobs_that_are_queued(api_only, store, how):
    shutil.rmtree(api_only.settings.weights_dir, ignore_errors=True)
    add_lora(api_only, "ink", file=lora_bytes(5))
    job = api_only.client.submit("a", model="lone", loras=[{"name": "ink"}])
    for key in weights_keys(api_only):
        damage(store.bucket, key, how)
    assert add_lora(api_only, "ink", file=lora_bytes(5)).status_code == 201
    swept(store)
    assert started_with(api_only, store, job) == [("ink", 1, None, False, lora_bytes(5))]


def test_sweeping_a_removed_lora_spares_the_pieces_that_a_new_upload_counts_on(api_only, store):
    add_lora(api_only, "ink", file=lora_bytes(6))
    swept(store)
    api_only.http.delete("/v1/loras/ink")
    pieces = send(api_only, lora_bytes(6), 300)
    for _ in range(2):
        ledger.sweep(store.db, store.bucket)
    assert api_only.http.post("/v1/loras", json={"name": "ink", "file": pieces}).status_code == 201


@pytest.mark.parametrize("content", [None, b"short", bytes(len(lora_bytes(7)))], ids=DAMAGES)
def test_a_workers_damaged_copy_is_fetched_again(api_only, store, content):
    add_model(api_only, "single", {"tuned.safetensors": lora_bytes(7)})
    copy = fetched(api_only, store, "single")
    copy.unlink()
    if content:
        copy.write_bytes(content)
    assert fetched(api_only, store, "single").read_bytes() == lora_bytes(7)


def test_a_model_is_removed_only_when_idle_and_its_weights_go_with_it(api_only, store):
    add_model(api_only, "folder", FOLDER)
    job = api_only.client.submit("a", model="folder")
    assert [api_only.http.delete(f"/v1/models/{name}").status_code for name in ("folder", "demo")] == [409, 409]
    api_only.client.cancel(job)
    assert [api_only.http.delete("/v1/models/folder").status_code for _ in range(2)] == [204, 404]
    assert swept(store) == 0
    assert api_only.client.get(job).status == "canceled"
    assert "folder" not in [model["name"] for model in api_only.http.get("/v1/models").json()["data"]]
    assert api_only.http.post("/v1/jobs", json={"prompt": "a", "model": "folder"}).status_code == 422
    assert api_only.http.post(f"/v1/jobs/{job.id}/retry").status_code == 422
    add_model(api_only, "folder", FOLDER)
    assert registry.Stamp("folder", 3, has_card=False) in FakeWorker(api_only).do(registry.stamps)


def test_a_reload_frees_a_hub_model_from_its_commit(api_only, store):
    api_only.add_model("hub", "owner/name", dtype="float16")
    fake_worker = FakeWorker(api_only)
    fake_worker.do(registry.publish_card, fake_worker.do(registry.get, "hub"), presets.demo_card())
    assert api_only.http.post("/v1/models/hub/reload", json={"revision": "v2"}).json()["card"] is None
    entry = fake_worker.do(registry.get, "hub")
    assert (entry.version, entry.options.revision, entry.options.dtype) == (2, "v2", "float16")
    assert api_only.http.post("/v1/models/lone/reload").status_code == 200
    assert api_only.http.post("/v1/models/lone/reload", json={"revision": "v2"}).status_code == 422


def test_the_sources_of_a_model(api_only, store):
    good = ["owner/name", "owner/name/a b.safetensors", "o/n/split/a.safetensors", "o/n/a.gguf", "/m", "/m/a.gguf"]
    bad = ["name", "./m", "../m", "o/n/folder", "o/n/../a.safetensors", "/m/a.ckpt", f"upload:{'0' * 64}"]
    replies = [api_only.http.post("/v1/models", json={"name": "m", "source": source}) for source in good + bad]
    assert [reply.status_code for reply in replies] == [201] * len(good) + [422] * len(bad)


def test_an_upload_repeated_with_its_key_is_the_same_file(api_only):
    def upload(content, key):
        return api_only.http.post("/v1/files", files={"file": content}, headers={"Idempotency-Key": key}).json()["id"]

    first = upload(b"a", "k")
    assert upload(b"a", "k") == first
    assert upload(b"b", "k") != first
    assert upload(b"a", "l") != first
