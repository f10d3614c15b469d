"""What `farm migrate` does to a database that is in use."""

from pathlib import Path

import pytest
from alembic.script import ScriptDirectory

from farm.server.db.migrate import SCRIPTS, migrate, require_migrated
from farm.server.jobs import artifacts, records, transitions
from farm.server.models import registry
from farm.server.prepare import prepare_database
from farm.server.queue import autoscaling
from farm.server.storage import ledger
from farm.spec.card import NewModel
from farm.spec.errors import SetupError
from farm.spec.request import JobRequest
from tests.support.fake_worker import FakeWorker

pytestmark = pytest.mark.quick

RELEASED_REVISIONS = ["0001", "0005"]
OLD_WORKER_SUCCEEDS = """
INSERT INTO objects (key) VALUES ('clip');
INSERT INTO artifacts VALUES ('job_running', 'output', 0, 0, 'clip', '{}');
UPDATE jobs SET status = 'succeeded', lease_until = NULL, finished_at = now() WHERE id = 'job_running'"""


def go_back_to(site, revision):
    """Replace the site's database with one that the release of that revision has been using."""
    with site.db.begin() as tx:
        tx.run("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    request = JobRequest(prompt="red", model="demo", format="mp4").model_dump_json()
    for released in RELEASED_REVISIONS[: RELEASED_REVISIONS.index(revision) + 1]:
        migrate(site.db, released)
        rows = Path(__file__).with_name(f"rows_at_{released}.sql").read_text()
        with site.db.connect() as connection:
            connection.execute(rows.replace("$REQUEST", request))


def columns_by_table(site):
    statement = """SELECT table_name, string_agg(quote_ident(column_name), ', ') AS names
                   FROM information_schema.columns
                   WHERE table_schema = 'public' AND table_name <> 'alembic_version' GROUP BY 1"""
    return {row["table_name"]: row["names"] for row in site.sql(statement)}


def contents(site, columns):
    with site.db.read() as tx:
        return {
            table: tx.all(str, f"SELECT ROW({names})::text FROM {table} ORDER BY 1") for table, names in columns.items()
        }


@pytest.mark.parametrize("revision", RELEASED_REVISIONS)
def test_every_row_of_a_released_database_comes_through_whole(site, revision):
    go_back_to(site, revision)
    columns = columns_by_table(site)
    before = contents(site, columns)
    assert [table for table, rows in before.items() if not rows] == []
    with pytest.raises(SetupError, match="farm migrate"):
        require_migrated(site.db)
    migrate(site.db)
    require_migrated(site.db)
    assert contents(site, columns) == before


@pytest.mark.parametrize("revision", RELEASED_REVISIONS)
def test_a_released_databases_queue_goes_on(site, revision):
    go_back_to(site, revision)
    prepare_database(site.db, site.key)
    worker = FakeWorker(site)
    own = worker.do(registry.get, "own")
    assert (own.source, own.version, own.options.fps) == ("/models/own", 3, 12)

    ledger.sweep(site.db, worker.bucket)
    keys = {row["key"] for row in site.sql("SELECT key FROM objects")}
    assert "held" in keys
    assert "stray" not in keys

    lease = worker.claim()
    assert lease.job_id == "job_queued"
    worker.do(artifacts.add, "job_queued", [artifacts.Artifact("preview", 0, "held")])
    worker.finish(lease)
    assert site.sql("SELECT status FROM jobs WHERE id = 'job_queued'") == [{"status": "succeeded"}]
    assert len(worker.do(records.selected, records.Selection(account_id=1, model="demo"), 9)) == 3


def test_the_writes_of_a_worker_of_the_first_release_keep_stages_and_tallies_right(site):
    go_back_to(site, "0001")
    prepare_database(site.db, site.key)
    worker = FakeWorker(site)
    sequel = worker.submit(inputs={"video": "job_running"})
    queue = worker.do(autoscaling.queue, 300)
    assert (queue.queued, queue.blocked, queue.running) == (1, 1, 1)
    [row] = site.sql("SELECT request FROM jobs WHERE id = %(id)s", id=sequel)
    assert not row["request"].keys() & {"loras", "previews", "compute_share"}, "an older worker would refuse it"
    assert worker.claim().job_id == "job_queued"
    assert site.sql("SELECT id FROM jobs WHERE status = 'queued' AND not_before <= now()") == [], "it must skip a stage"

    with site.db.begin() as tx:
        tx.run(OLD_WORKER_SUCCEEDS)
    worker.do(transitions.advance_stages)
    assert worker.claim().job_id == sequel
    assert worker.do(autoscaling.queue, 300).queued == 0


def test_migrating_again_changes_nothing(site):
    worker = FakeWorker(site)
    worker.submit()
    worker.do(registry.add, NewModel(name="sdxl", source="owner/fine-tune"))
    columns = columns_by_table(site)
    before = contents(site, columns)
    assert prepare_database(site.db, None) is None
    assert contents(site, columns) == before


def test_a_newer_database_is_left_alone(site):
    with site.db.begin() as tx:
        tx.run("UPDATE alembic_version SET version_num = '9999'")
    require_migrated(site.db)
    with pytest.raises(SetupError, match="newer release"):
        prepare_database(site.db, None)


def test_an_empty_database_names_the_remedy(site):
    with site.db.begin() as tx:
        tx.run("DROP TABLE alembic_version")
    with pytest.raises(SetupError, match="farm migrate"):
        require_migrated(site.db)


def test_the_names_of_the_migrations_give_their_revisions_and_their_order():
    oldest_first = reversed(list(ScriptDirectory(SCRIPTS).walk_revisions()))
    named = sorted(file.name.partition("_")[0] for file in (SCRIPTS / "versions").glob("*.py"))
    assert [script.revision for script in oldest_first] == named
