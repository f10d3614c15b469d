"""What every connection can count on."""

import time
from datetime import timedelta

import pytest
from structlog.testing import capture_logs

from farm.server.db import Database
from farm.spec.errors import Unavailable


def test_a_servers_own_defaults_change_nothing(site):
    name = site.sql("SELECT current_database() AS name")[0]["name"]
    odd = {"default_transaction_isolation": "'repeatable read'", "datestyle": "German", "intervalstyle": "iso_8601"}
    with site.db.read() as tx:
        for setting, value in odd.items():
            tx.run(f"ALTER DATABASE {name} SET {setting} = {value}")
    with Database(site.env["FARM_DATABASE_URL"]).connect() as fresh:
        row = fresh.execute("SELECT current_setting('transaction_isolation'), now(), interval '1 day'").fetchone()
    assert (row[0], row[1].utcoffset(), row[2]) == ("read committed", timedelta(0), timedelta(days=1))


def test_a_long_loop_is_not_taken_for_a_frozen_process(api_only):
    with api_only.db.begin() as tx:
        tx.run("SET LOCAL idle_in_transaction_session_timeout = '1s'")
        for pause in tx.paced([0.05] * 24):
            time.sleep(pause)
        assert tx.one("SELECT true AS alive")["alive"]


def test_an_outage_is_logged_when_it_begins_and_when_it_ends(api_only, caplog):
    with capture_logs() as lines:
        for _ in range(3):
            with pytest.raises(Unavailable):
                api_only.sql("SELECT pg_terminate_backend(pg_backend_pid())")
        api_only.sql("SELECT"), api_only.sql("SELECT")
    assert [line["event"] for line in lines if "database" in line["event"]] == ["database_unavailable", "database_back"]
    assert caplog.records == []
