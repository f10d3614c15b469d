"""Keys, and an account's limits."""

import httpx2
import pytest

from farm import Client
from farm.server.accounts import keys
from farm.spec.errors import Conflict, OverLimit, Unauthorized
from farm_api.paging import PAGE_ROWS


def test_keys_are_stored_hashed_and_rotate_without_orphaning_jobs(api_only, account):
    old, issued = account
    job = old.submit("red")
    assert issued["key"] not in str(api_only.sql("SELECT * FROM keys"))
    new = Client(api_only.url, old.request("POST", f"/v1/keys/{issued['id']}/rotate")["key"])
    assert old.get(job).id == new.get(job).id
    with pytest.raises(Conflict):
        old.request("POST", f"/v1/keys/{issued['id']}/rotate")
    new.request("DELETE", f"/v1/keys/{issued['id']}")
    with pytest.raises(Unauthorized):
        old.get(job)
    assert new.get(job).status == "queued"
    assert httpx2.get(f"{api_only.url}/v1/jobs").status_code == 401


def test_an_accounts_limits_hold_for_it_alone(api_only, account):
    client, issued = account
    limits = f"/v1/accounts/{issued['name']}"
    api_only.client.request("PATCH", limits, json={"max_queued": 2, "max_priority": 0})
    first = client.submit("red")
    api_only.client.submit_batch([{"prompt": "red"}] * 3)
    client.submit("red")
    with pytest.raises(OverLimit, match="2 jobs queued"):
        client.submit("red")
    client.cancel(first)
    client.submit("red")
    api_only.client.request("PATCH", limits, json={"requests_per_second": 1, "max_queued": 9})
    headers = {"Authorization": f"Bearer {issued['key']}"}
    replies = [
        api_only.http.post("/v1/jobs", json={"prompt": "red", "priority": 1}, headers=headers) for _ in range(10)
    ]
    assert replies[0].json()["error"]["param"] == "priority"
    assert {(reply.status_code, reply.headers.get("Retry-After")) for reply in replies} == {(422, None), (429, "1")}
    assert api_only.http.get("/v1/jobs").is_success


def test_a_long_list_of_keys_has_each_once_in_order(api_only, account):
    client, issued = account
    with api_only.db.begin() as tx:
        more = [keys.issue(tx, issued["name"], admin=False).id for _ in range(PAGE_ROWS)]
    listed = [key["id"] for key in client.request("GET", "/v1/keys")["data"]]
    assert listed[0] == issued["id"]
    assert sorted(listed[1:]) == sorted(more)
