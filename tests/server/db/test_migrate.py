"""What `farm migrate` does to a database that is in use."""

import pytest
from alembic import command

from farm.server.db import migrate
from farm.server.db.migrate import require_migrated
from farm.server.fleet import autoscaling
from farm.server.jobs import artifacts, records, transitions
from farm.server.models import registry
from farm.server.prepare import prepare_database
from farm.server.storage import ledger
from farm.spec.card import NewModel
from farm.spec.errors import SetupError, Unavailable
from farm.spec.request import JobRequest
from tests.support.fake_worker import FakeWorker

FIRST_RELEASE = """
WITH account AS (INSERT INTO accounts (name, link_secret, webhook_secret) VALUES ('admin', 'a', 'b')),
     model AS (INSERT INTO models (name, source, options, preset) VALUES ('demo', 'builtin:demo', '{}', true)),
     own AS (INSERT INTO models VALUES ('own', '/models/own', '{"fps": 12}', false, 3)),
     objects AS (INSERT INTO objects (key, sweep_at) VALUES ('held', now()), ('stray', now())),
     input AS (INSERT INTO artifacts VALUES ('job_queued', 'input', 0, 0, 'held', '{}')),
     worker AS (INSERT INTO workers VALUES ('old', 'rendering', 'cpu', 0, 'demo', '[]', '{}', '{}', now()))
INSERT INTO jobs (id, account_id, model, shape, request, priority, status, lease_until)
VALUES ('job_queued', 1, 'demo', '', %(request)s, 0, 'queued', NULL),
       ('job_running', 1, 'demo', '', %(request)s, 0, 'running', now())"""
FIRST_RELEASE_SUCCEEDS = """
INSERT INTO objects (key) VALUES ('clip');
INSERT INTO artifacts VALUES ('job_running', 'output', 0, 0, 'clip', '{}');
UPDATE jobs SET status = 'succeeded', lease_until = NULL, finished_at = now() WHERE id = 'job_running'"""


def test_migrating_again_keeps_jobs_keys_and_an_admins_models(site):
    fake_worker = FakeWorker(site)
    fake_worker.submit()
    fake_worker.do(registry.add, NewModel(name="sdxl", source="owner/fine-tune"))
    tables = ["jobs", "keys", "accounts", "models"]
    before = [site.sql(f"SELECT * FROM {table} ORDER BY 1") for table in tables]
    assert prepare_database(site.db, None) is None
    assert [site.sql(f"SELECT * FROM {table} ORDER BY 1") for table in tables] == before


def test_a_queue_of_the_first_release_goes_on_and_its_workers_writes_keep_stages_and_tallies_right(site):
    with site.db.begin() as tx:
        tx.run("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    with site.db.engine.begin() as connection:
        (config := migrate._config()).attributes["connection"] = connection
        command.upgrade(config, "0001")
    with site.db.begin() as tx:
        tx.run(FIRST_RELEASE, request=JobRequest(prompt="red", model="demo", format="mp4").model_dump_json())
    prepare_database(site.db, site.key)
    fake_worker = FakeWorker(site)
    ledger.sweep(site.db, fake_worker.bucket)
    fake_worker.do(artifacts.add, "job_queued", [artifacts.Artifact("preview", 0, "held")])
    own, listed = fake_worker.do(registry.get, "own"), fake_worker.do(records.page, 1, 9, None, model="demo")
    assert (own.source, own.version, own.options.fps) == ("/models/own", 3, 12)
    assert ([job["id"] for job in listed], site.sql("SELECT key FROM objects")) == (
        ["job_running", "job_queued"],
        [{"key": "held"}],
    )
    sequel = fake_worker.submit(inputs={"video": "job_running"})
    assert [getattr(fake_worker.do(autoscaling.queue, 300), name) for name in ("queued", "blocked", "running")] == [
        1,
        1,
        1,
    ]
    [row] = site.sql("SELECT request FROM jobs WHERE id = %(id)s", id=sequel)
    assert not row["request"].keys() & {"loras", "previews", "compute_share"}, "an older worker would refuse it"
    assert fake_worker.claim().job_id == "job_queued"
    assert site.sql("SELECT id FROM jobs WHERE status = 'queued' AND not_before <= now()") == [], "it must skip a stage"
    fake_worker.do(lambda tx: tx.run(FIRST_RELEASE_SUCCEEDS))
    assert [job["id"] for job in fake_worker.do(transitions.advance_stages)] == [sequel]
    assert (fake_worker.claim().job_id, fake_worker.do(autoscaling.queue, 300).queued) == (sequel, 0)


def test_a_process_outlives_a_migration_that_widens_a_table_it_has_been_reading(site):
    def read():
        with site.db.read() as tx:
            return tx.one("SELECT * FROM accounts")

    assert [read()["name"] for _ in range(10)] == ["admin"] * 10  # often enough to be prepared
    with site.db.connect() as other:
        other.execute("ALTER TABLE accounts ADD newer int")
    with pytest.raises(Unavailable):
        read()
    assert "newer" in read()


def test_a_newer_database_is_left_alone_and_an_empty_one_is_named(site):
    site.sql("UPDATE alembic_version SET version_num = '9999' RETURNING 1")
    with pytest.raises(SetupError, match="newer release"):
        prepare_database(site.db, None)
    FakeWorker(site).do(lambda tx: tx.run("DROP TABLE alembic_version"))
    with pytest.raises(SetupError, match="farm migrate"):
        require_migrated(site.db)
