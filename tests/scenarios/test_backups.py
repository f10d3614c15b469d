"""The steps of docs/backups.md for your own servers, run as they are written there."""

import asyncio
import os
import re
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import httpx2
import pytest

from farm import Client, NotFound
from farm.cli.local import garage, programs
from farm.server.fleet import grants
from farm.server.jobs import transitions
from farm.server.storage import ledger
from farm.server.storage.bucket import Bucket
from farm.spec.job import Metrics
from tests.support.command import said
from tests.support.fake_worker import FakeWorker
from tests.support.harness import Site, until
from tests.support.uploads import add_lora, lora_bytes

PAGE = Path(__file__).parents[2] / "docs/backups.md"
STEPS = dict(re.findall(r"```sh step=(\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL))
LONG_VIDEO = {"prompt": "a red circle moving left", "seconds": 8, "num_inference_steps": 4, "seed": 1}


@pytest.fixture(scope="module")
def follow(servers):
    """Runs steps of the page in a folder, with a site's settings and rclone's two remotes."""
    rclone = programs.default_prefix().with_name("rclone")
    if not (rclone / "bin/rclone").exists():
        asyncio.run(programs.install(["rclone"], rclone))
    identity = servers.identity
    key = (identity.s3_access_key, identity.s3_secret_key)
    assert garage.provision(identity.garage_admin_url, identity.garage_admin_token, "backups", *key)
    remote = {
        "TYPE": "s3",
        "PROVIDER": "Other",
        "REGION": "garage",
        "ENDPOINT": identity.s3_endpoint,
        "ACCESS_KEY_ID": identity.s3_access_key,
        "SECRET_ACCESS_KEY": identity.s3_secret_key,
    }
    env = {f"RCLONE_CONFIG_{name}_{option}": value for name in ("LIVE", "SAFE") for option, value in remote.items()}
    folders = [Path(sys.executable).parent, programs.ensure_programs(print), rclone / "bin", os.defpath]
    env["PATH"] = os.pathsep.join(map(str, folders))
    env["BACKUP_BUCKET"] = "backups"

    def run_steps(site, folder, *steps):
        script = "\n".join(textwrap.dedent(STEPS[step]) for step in steps)
        command = ["bash", "-euc", script]
        done = subprocess.run(command, cwd=folder, env=site.environment(**env), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run_steps


def emptied_site(servers, like):
    """A site with no tables, and the prefix and the API key of another."""
    site = Site(servers, s3_prefix=like.settings.s3_prefix, lease_seconds=3)
    with site.db.begin() as tx:
        tx.run("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    site.key = like.key
    site.client = Client(site.url, like.key, retry_seconds=60)
    return site


def stored(site):
    """The ETag of each object under the site's prefix."""
    with closing(garage.s3_client(site.servers.identity)) as s3:
        listing = s3.list_objects_v2(Bucket=site.settings.s3_bucket, Prefix=f"{site.settings.s3_prefix}/")
    return {entry["Key"]: entry["ETag"] for entry in listing.get("Contents", [])}


def recorded(site):
    return {row["key"] for row in site.sql("SELECT key FROM objects")}


def sweep(site):
    ledger.sweep(site.db, Bucket(site.settings), most=1000)


def test_a_dump_that_is_older_than_the_bucket_loses_no_job_and_no_newer_object(site, servers, follow, tmp_path):
    site.start("api", "worker")
    client = site.client
    kept = client.generate("red", num_inference_steps=1)
    deleted = client.generate("blue", num_inference_steps=1)
    upload = client.upload(b"picture")
    rendering = client.submit(**LONG_VIDEO, quality="exact", format="frames")
    until(lambda: client.get(rendering).segments)
    with site.frozen("worker"):
        follow(site, tmp_path, "backup")
        assert client.get(rendering).status == "running"
        in_the_dump = recorded(site)
        windows = {row["key"] for row in site.sql("SELECT key FROM artifacts WHERE role IN ('piece', 'carry')")}
    assert (tmp_path / "farm.dump").stat().st_mode & 0o077 == 0

    undisturbed = client.wait(rendering)
    client.generate("green", num_inference_steps=1)
    client.delete(deleted)
    client.request("DELETE", f"/v1/files/{upload}")
    site.kill("api")
    site.kill("worker")
    sweep(site)
    assert windows and not windows & stored(site).keys()
    newer = {key: etag for key, etag in stored(site).items() if key not in in_the_dump}
    assert newer

    with emptied_site(servers, like=site) as restored:
        report = follow(restored, tmp_path, "restore", "reconcile")
        assert deleted.id in report and upload in report and kept.id not in report
        restored.start("keeper", "worker", "api")
        again = restored.client.wait(rendering)
        assert [output.sha256 for output in again.outputs] == [undisturbed.outputs[0].sha256]
        restored.client.download(kept, tmp_path / "kept.mp4")
        with pytest.raises(NotFound):
            restored.client.get(deleted)
        sweep(restored)
        assert newer.items() <= stored(restored).items()


def test_a_lost_bucket_is_copied_back_and_invites_keep_their_rights_on_the_same_server(site, servers, follow, tmp_path):
    site.start("api")
    worker = FakeWorker(site)
    job_id = worker.submit()
    worker.finish()
    invite = site.client.invite("studio")
    follow(site, tmp_path, "backup")
    site.kill("api")
    before = stored(site)
    for key in before:
        worker.bucket.delete(key)

    with emptied_site(servers, like=site) as restored:
        follow(restored, tmp_path, "restore", "copy-back")
        assert stored(restored) == before
        assert said(restored, "reconcile") == []
        assert restored.sql("SELECT id, status FROM jobs") == [{"id": job_id, "status": "succeeded"}]
        rights = restored.sql("SELECT has_table_privilege(%(role)s, 'jobs', 'UPDATE') AS granted", role=invite.id)
        assert rights == [{"granted": True}]


def test_reconcile_changes_nothing_unless_asked_and_then_only_what_is_gone(api_only):
    client = api_only.client
    worker = FakeWorker(api_only)
    job_id = worker.submit(n=2)
    lease = worker.claim()
    lost_output = worker.upload(lease, "output", part=0)
    lost_poster = worker.upload(lease, "poster", part=1)
    files = [lost_output, lost_poster, worker.upload(lease, "output", part=1)]
    worker.do(transitions.succeed, lease, files, Metrics())
    add_lora(api_only, "lost-lora", file=lora_bytes(4711))
    [piece, *_] = api_only.sql("SELECT h.key FROM holds h JOIN loras l ON l.key = h.holder WHERE name = 'lost-lora'")
    for key in (lost_output.key, lost_poster.key, piece["key"]):
        worker.bucket.delete(key)
    invite = client.invite("on another server")
    grants.drop_role(api_only.db, invite.id)

    expected = {("output", job_id), ("poster", job_id), ("lora", "lost-lora"), ("invite", invite.id)}
    assert {(loss["kind"], loss["name"]) for loss in said(api_only, "reconcile")} == expected
    assert len(client.get(job_id).outputs) == 2

    said(api_only, "reconcile", "--apply")
    [output] = client.get(job_id).outputs
    assert httpx2.get(output.url).is_success
    assert output.poster_url is None
    assert invite.id not in [listed.id for listed in client.invites()]
    client.remove_lora("lost-lora")
    assert said(api_only, "reconcile") == []
