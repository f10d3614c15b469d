"""Who gets in, what their cookie is good for, and what a page may do."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from alembic import command

from farm.cli.local.farm import sign_in_link
from farm.server.accounts import sessions
from farm.server.db import migrate
from tests.support.fake_worker import FakeWorker
from tests.support.visitor import signed_in

PAGES = ["/", "/activity", "/queue", "/gallery", "/batches", "/models", "/workers", "/accounts", "/account?name=admin"]


def follow(api_only, link):
    return httpx2.post(f"{api_only.url}/sign-in", headers={"X-Sign-In-Link": link.partition("#")[2]})


def asks_to_sign_in(reply):
    return "Sign in to diffusion-farm" in reply.text


@pytest.fixture
def guest(api_only):
    return api_only.http.post("/v1/keys", json={"name": "guest"}).json()


def test_a_link_works_once_and_gives_a_cookie_that_scripts_cannot_read(api_only):
    link = sign_in_link({"FARM_URL": api_only.url, "FARM_API_KEY": api_only.key})
    assert asks_to_sign_in(httpx2.get(link))
    with ThreadPoolExecutor() as pool:
        replies = sorted(pool.map(follow, [api_only] * 6, [link] * 6), key=lambda reply: reply.status_code)
    assert [reply.status_code for reply in replies] == [204, *[401] * 5]
    given = replies[0].headers["Set-Cookie"]
    assert "HttpOnly" in given
    assert "SameSite=Lax" in given
    assert "Secure" not in given
    again = {"headers": {"X-Sign-In-Link": link.partition("#")[2]}, "cookies": replies[0].cookies}
    assert httpx2.post(f"{api_only.url}/sign-in", **again).status_code == 204
    (token,) = replies[0].cookies.values()
    assert api_only.key not in given
    assert token not in str(api_only.sql("SELECT * FROM sessions"))
    assert follow(api_only, f"#{token}").status_code == 401


def test_behind_tls_the_cookie_is_secure(api_only):
    reply = api_only.http.post("/sign-in", headers={"Origin": api_only.url.replace("http", "https")})
    api_only.http.cookies.clear()
    assert "Secure" in reply.headers["Set-Cookie"]


def test_a_session_ends_on_signing_out_with_its_key_and_in_time(api_only, guest):
    with (
        signed_in(api_only, guest["key"]) as first,
        signed_in(api_only, guest["key"]) as second,
        signed_in(api_only) as third,
    ):
        kept = dict(first.cookies)
        assert first.post("/sign-out").status_code == 204
        assert asks_to_sign_in(httpx2.get(api_only.url, cookies=kept))
        assert not asks_to_sign_in(second.get("/"))
        api_only.http.delete(f"/v1/keys/{guest['id']}")
        assert asks_to_sign_in(second.get("/"))
        assert second.get("/v1/jobs").status_code == 401
        link = api_only.http.post("/v1/sign-in-links").json()["url"]
        api_only.sql("UPDATE sessions SET expires_at = now() RETURNING 1")
        assert asks_to_sign_in(third.get("/"))
        assert follow(api_only, link).status_code == 401


def test_a_cookie_alone_changes_nothing(api_only):
    job_id = FakeWorker(api_only).submit()
    with signed_in(api_only) as own, signed_in(api_only) as other:
        for headers in ({}, {"X-CSRF-Token": ""}, {"X-CSRF-Token": other.headers["X-CSRF-Token"]}):
            for path in ("/jobs", "/sign-out", "/v1/jobs", f"/v1/jobs/{job_id}/cancel"):
                sent = {"data": {"model": "demo", "prompt": "red"}, "cookies": own.cookies, "headers": headers}
                assert httpx2.post(api_only.url + path, **sent).status_code in (401, 403)
        assert api_only.sql("SELECT status FROM jobs") == [{"status": "queued"}]
        assert own.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "canceled"
    assert httpx2.post(f"{api_only.url}/sign-in", data={"key": api_only.key}).status_code == 401


def test_a_session_gets_no_secret_that_would_outlast_it(api_only):
    with signed_in(api_only) as admin:
        for path in ("/v1/sign-in-links", "/v1/keys", "/v1/webhooks/secret/rotate"):
            assert admin.post(path, json={"name": "a"}).status_code == 403
        assert admin.get("/metrics").status_code == 403


def test_under_a_proxys_path_the_cookie_and_a_jobs_location_stay_there(site):
    site.start("api", public_url=f"{site.url}/farm")
    assert "Path=/farm;" in site.http.post("/sign-in").headers["Set-Cookie"]
    assert site.http.post("/v1/jobs", json={"prompt": "red"}).headers["Location"].startswith("/farm/v1/jobs/job_")


def test_an_account_sees_only_its_own_and_a_stranger_nothing(api_only, guest):
    fake_worker = FakeWorker(api_only)
    job_id = fake_worker.submit(format="mp4")
    fake_worker.finish()
    fake_worker.submit()
    about = [f"/jobs/{job_id}", f"/jobs/{job_id}/download/0", f"/?like={job_id}"]
    assert all(asks_to_sign_in(httpx2.get(api_only.url + path)) for path in PAGES + about)
    with signed_in(api_only, guest["key"]) as visitor:
        assert [visitor.get(path).status_code for path in PAGES + about] == [200] * 6 + [403] * 3 + [404] * 3
        assert not any("jobs/job_" in visitor.get(path).text for path in PAGES)


def test_a_mistyped_address_gives_a_browser_a_page_and_a_program_an_error(api_only):
    as_browser = {"Accept": "text/html,*/*;q=0.8"}
    reply = httpx2.get(f"{api_only.url}/galery", headers=as_browser)
    assert reply.status_code == 404
    assert "There is no such page" in reply.text
    assert "Content-Security-Policy" in reply.headers
    for path, headers in [("/galery", {}), ("/v1/galery", as_browser)]:
        assert httpx2.get(api_only.url + path, headers=headers).json()["error"]["code"] == "not_found"


def test_pages_run_only_the_farms_own_files(api_only):
    with signed_in(api_only) as visitor:
        for path in ["/sign-in", "/jobs/job_0", *PAGES]:
            reply = visitor.get(path)
            policy = reply.headers["Content-Security-Policy"]
            assert all(rule in policy for rule in ("default-src 'none'", "script-src 'self';", "ancestors 'none'"))
            assert not re.search(r"unsafe|\*", policy)
            assert not re.search(r'(src|href)="(https?:)?//', reply.text)


def test_an_upload_is_never_served_as_a_page(api_only):
    made = api_only.http.post(
        "/v1/files", files={"file": ("a.html", b"GIF89a\0<script>1</script>", "text/html")}
    ).json()
    (stored,) = api_only.sql("SELECT key FROM files WHERE id = %(id)s", id=made["id"])
    assert (
        httpx2.get(FakeWorker(api_only).bucket.link(stored["key"], 60, "a"))
        .headers["Content-Type"]
        .endswith("octet-stream")
    )
    job = api_only.client.submit("red", inputs={"image": made["id"]})
    with signed_in(api_only) as visitor:
        assert stored["key"] not in visitor.get(f"/jobs/{job.id}").text


def test_a_key_of_the_first_release_can_sign_in(site):
    with site.db.engine.begin() as connection:
        connection.exec_driver_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        (config := migrate._config()).attributes["connection"] = connection
        command.upgrade(config, "0001")
        connection.exec_driver_sql(
            """INSERT INTO accounts (name, link_secret, webhook_secret) VALUES ('studio', 'a', 'b');
               INSERT INTO keys (id, account_id, sha256, hint, admin) VALUES ('key_1', 1, 'c', 'd', false)"""
        )
    migrate.migrate(site.db)
    with site.db.begin() as tx:
        assert sessions.resume(tx, sessions.issue(tx, "cookie", "key_1")).key_id == "key_1"
