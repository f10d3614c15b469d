"""What every connection can count on."""

import time
from datetime import timedelta

from farm.db import Database


def test_a_servers_own_defaults_change_nothing(site):
    name = site.sql("SELECT current_database() AS name")[0]["name"]
    odd = {"default_transaction_isolation": "'repeatable read'", "datestyle": "German", "intervalstyle": "iso_8601"}
    with site.db.read() as tx:
        for setting, value in odd.items():
            tx.run(f"ALTER DATABASE {name} SET {setting} = {value}")
    with Database(site.env["FARM_DATABASE_URL"]).connect() as fresh:
        row = fresh.execute("SELECT current_setting('transaction_isolation'), now(), interval '1 day'").fetchone()
    assert (row[0], row[1].utcoffset(), row[2]) == ("read committed", timedelta(0), timedelta(days=1))


def test_a_long_loop_is_not_taken_for_a_frozen_process(desk):
    with desk.db.begin() as tx:
        tx.run("SET LOCAL idle_in_transaction_session_timeout = '1s'")
        for pause in tx.paced([0.05] * 24):
            time.sleep(pause)
        assert tx.one("SELECT true AS alive")["alive"]
