"""A database of the first release keeps its models, jobs and objects when weights are added to it."""

from alembic import command

from farm.db import migrate
from farm.models import registry
from farm.storage import ledger
from farm.storage.bucket import Bucket

RELEASED = """
INSERT INTO accounts (name, link_secret, webhook_secret) VALUES ('studio', 'a', 'b');
INSERT INTO models (name, source, options, preset, version) VALUES ('own', '/models/own', '{"fps": 12}', false, 3);
INSERT INTO jobs (id, account_id, model, shape, request, priority) VALUES ('job_1', 1, 'own', '', '{}', 0);
INSERT INTO objects (key, sweep_at) VALUES ('held', now()), ('stray', now());
INSERT INTO artifacts VALUES ('job_1', 'input', 0, 0, 'held', '{}')
"""


def test_rows_of_the_first_release_are_whole_after_the_upgrade(site):
    with site.db.engine.begin() as connection:
        connection.exec_driver_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        (config := migrate._config()).attributes["connection"] = connection
        command.upgrade(config, "0001")
        connection.exec_driver_sql(RELEASED)
    migrate.migrate(site.db)
    ledger.sweep(site.db, Bucket(site.settings))
    with site.db.begin() as tx:
        (entry,) = registry.entries(tx)
        tx.run("INSERT INTO artifacts VALUES ('job_1', 'preview', 0, 0, 'held', '{}')")
    assert (entry.source, entry.version, entry.options.fps) == ("/models/own", 3, 12)
    assert site.sql("SELECT key FROM objects") == [{"key": "held"}]
