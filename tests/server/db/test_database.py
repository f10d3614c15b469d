"""What every connection can count on, and how an outage is reported."""

from datetime import timedelta

import pytest
from structlog.testing import capture_logs

from farm.server.db import Database
from farm.spec.errors import Unavailable

pytestmark = pytest.mark.quick


def test_a_servers_own_defaults_change_nothing(site):
    odd = {"default_transaction_isolation": "'repeatable read'", "datestyle": "German", "intervalstyle": "iso_8601"}
    with site.db.read() as tx:
        name = tx.one(str, "SELECT current_database()")
        for setting, value in odd.items():
            tx.run(f"ALTER DATABASE {name} SET {setting} = {value}")
    with Database(site.env["FARM_DATABASE_URL"]).connect() as fresh:
        statement = "SELECT current_setting('transaction_isolation'), now(), interval '1 day'"
        isolation, now, day = fresh.execute(statement).fetchone()
    assert isolation == "read committed"
    assert now.utcoffset() == timedelta(0)
    assert day == timedelta(days=1)


def test_an_outage_is_logged_when_it_begins_and_when_it_ends(site, caplog):
    with capture_logs() as lines:
        for _ in range(3):
            with pytest.raises(Unavailable):
                site.sql("SELECT pg_terminate_backend(pg_backend_pid())")
        for _ in range(2):
            site.sql("SELECT")
    assert [line["event"] for line in lines if "database" in line["event"]] == ["database_unavailable", "database_back"]
    assert caplog.records == []


def test_a_process_outlives_a_migration_that_widens_a_table_it_has_been_reading(site):
    def read():
        with site.db.read() as tx:
            return tx.one(dict, "SELECT * FROM accounts")

    for _ in range(10):  # often enough to be prepared
        read()
    with site.db.connect() as other:
        other.execute("ALTER TABLE accounts ADD newer int")
    with pytest.raises(Unavailable):
        read()
    assert "newer" in read()
