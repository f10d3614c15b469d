"""An admin's view of other accounts, erasing one, and models and LoRAs that are private."""

import httpx2
import numpy as np
import pytest
from safetensors.numpy import save_file

from farm.client import Client
from farm.server.jobs import erasure
from farm.spec.errors import Conflict, Forbidden, InvalidRequest, NotFound, Unauthorized
from tests.support import small_files
from tests.support.command import run, said
from tests.support.customers import customer
from tests.support.fake_worker import FakeWorker


@pytest.fixture
def acme(api_only):
    with customer(api_only) as client:
        yield client


@pytest.fixture
def other(api_only):
    with customer(api_only) as client:
        yield client


def test_an_admin_reaches_an_accounts_jobs_only_by_naming_it(api_only, acme, other):
    done = acme.submit("red")
    FakeWorker(api_only).finish(gpu_seconds=2)
    job = acme.submit("blue")
    with pytest.raises(NotFound):
        api_only.client.get(job)

    with Client(api_only.url, api_only.key, account=acme.name) as admin:
        assert [each.id for each in admin.jobs()] == [job.id, done.id]
        assert next(admin.stream(done)).status == "succeeded"
        [listed] = [account for account in admin.accounts() if account.name == acme.name]
        assert (listed.queued, listed.running, listed.used_gpu_seconds) == (1, 0, 2)
    assert api_only.http.get(f"/v1/jobs/{done.id}/content", params={"account": acme.name}).status_code == 302
    assert said(api_only, "jobs", "cancel", job.id, "--account", acme.name)["status"] == "canceled"
    assert acme.name in run(api_only, "accounts", "list").output

    with Client(api_only.url, other.key, account=acme.name) as stranger, pytest.raises(Forbidden):
        stranger.get(job)
    with pytest.raises(Forbidden):
        other.accounts()
    for name, status in (("nobody", 404), ("", 404), ("a\0", 422)):
        assert api_only.http.get(f"/v1/jobs/{job.id}", params={"account": name}).status_code == status
    assert api_only.http.get("/v1/webhooks/secret", params={"account": acme.name}).status_code == 422


def test_an_erasure_that_was_cut_short_is_taken_up(api_only, acme, other, monkeypatch):
    acme.submit_batch([{"prompt": "red"}] * 7, webhook={"url": "http://127.0.0.1:9/"})
    kept = other.submit("blue", inputs={"image": small_files.PNG})
    account_id = erasure.begin(api_only.db, acme.name, asked_by=0)
    assert api_only.client.account(acme.name).erasing
    with pytest.raises(Conflict, match="being erased"):
        api_only.client.create_key(acme.name)

    monkeypatch.setattr(erasure, "WORK_SECONDS", 0)
    assert not erasure.work_on(api_only.db, account_id)
    run(api_only, "accounts", "erase", acme.name, "--yes")
    with pytest.raises(Unauthorized):
        acme.keys()
    assert [row["id"] for row in api_only.sql("SELECT id FROM jobs")] == [kept.id]

    with Client(api_only.url, api_only.client.create_key(acme.name).key) as namesake:
        assert list(namesake.jobs()) == []


def test_an_account_cannot_erase_itself_and_only_an_admin_erases(api_only, acme, other):
    with pytest.raises(Conflict):
        api_only.client.erase_account("admin")
    with pytest.raises(Forbidden):
        other.erase_account(acme.name)
    assert not any(account.erasing for account in api_only.client.accounts())


def test_an_account_with_a_slash_in_its_name_can_be_limited_and_erased(api_only):
    api_only.client.create_key("team/a b")
    assert api_only.client.set_limits("team/a b", max_queued=3).max_queued == 3
    api_only.client.erase_account("team/a b")
    with pytest.raises(NotFound):
        api_only.client.account("team/a b")


def test_a_private_model_does_not_exist_for_other_accounts(api_only, acme, other):
    assert "no model 'secret-one' yet" in run(api_only, "accounts", "restrict", "model", "secret-one", acme.name).output
    api_only.add_model("secret-one", "owner/secret")
    canceled = acme.cancel(acme.submit("red", model="secret-one"))
    queued = acme.submit("red", model="secret-one")
    assert api_only.client.model("secret-one")

    headers = {"Authorization": f"Bearer {other.key}"}
    with httpx2.Client(base_url=api_only.url, headers=headers) as http:
        replies = [http.get(path) for path in ("/v1/models", "/v1/queue", "/v1/models/secret-on")]
        replies += [http.post(path, json={"prompt": "a", "model": "secret-on"}) for path in ("/v1/jobs", "/v1/videos")]
        replies.append(http.post("/v1/videos", json={"prompt": "a", "model": "owner/secret"}))
    assert [reply.status_code for reply in replies] == [200, 200, 404, 422, 422, 422]
    assert not any("secret-one" in reply.text for reply in replies)
    for use in (other.submit, other.estimate):
        with pytest.raises(InvalidRequest, match="no model"):
            use("red", model="secret-one")

    api_only.client.restrict("model", "secret-one", [other.name])
    with pytest.raises(InvalidRequest, match="no model"):
        acme.retry(canceled)
    acme.cancel(queued)
    api_only.client.erase_account(other.name)
    assert said(api_only, "accounts", "restrictions") == [{"kind": "model", "name": "secret-one", "accounts": []}]
    run(api_only, "accounts", "unrestrict", "model", "secret-one")
    assert acme.model("secret-one")
    api_only.client.remove_model("secret-one")


def test_a_private_lora_does_not_exist_for_other_accounts(api_only, acme, other, tmp_path):
    file = tmp_path / "face.safetensors"
    save_file({"transformer.a.lora_A.weight": np.zeros((1, 2), np.float32)}, file)
    api_only.client.restrict("lora", "face", [acme.name])
    api_only.client.add_lora("face", file)
    assert "face" in [lora.name for lora in acme.loras()]
    assert acme.submit("red", loras=[{"name": "face"}])
    assert "face" not in [lora.name for lora in other.loras()]
    for name in ("face", "fac"):
        with pytest.raises(InvalidRequest, match="no LoRA") as refused:
            other.submit("red", loras=[{"name": name}])
        assert "Did you mean 'face'" not in refused.value.message
    with pytest.raises(NotFound, match="no account 'nobody'"):
        api_only.client.restrict("lora", "face", ["nobody"])
    api_only.client.lift_restriction("lora", "face")
    api_only.client.remove_lora("face")


def test_a_budget_is_kept_from_a_caller_that_may_not_know_of_budgets(api_only):
    with customer(api_only, budget_gpu_seconds=5) as client:
        reply = api_only.client.request("PATCH", f"/v1/accounts/{client.name}", json={"max_queued": 3})
        assert set(reply) == {"max_priority", "max_queued", "max_running", "requests_per_second"}
        assert api_only.client.set_limits(client.name, max_queued=4).budget_gpu_seconds == 5
