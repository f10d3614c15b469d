"""A plan that was made for a small table doesn't outlive its growth."""

import pytest

from farm.server.db.statistics import analyze_grown_tables

pytestmark = pytest.mark.quick

GROW = "INSERT INTO objects (key) SELECT md5(n::text) FROM generate_series(1, 10000) n"


def plan_of_lookup(db):
    with db.read() as tx:
        return tx.first(str, "EXPLAIN EXECUTE lookup('key')")


@pytest.fixture
def db(site):
    """Its one connection has prepared a lookup by key that scans the table."""
    with site.db.read() as tx:
        tx.run("ALTER TABLE objects SET (autovacuum_enabled = false)")
        tx.run("INSERT INTO objects (key) VALUES ('key')")
        tx.run("ANALYZE objects")
        tx.run("SET plan_cache_mode = force_generic_plan")
        tx.run("PREPARE lookup AS SELECT * FROM objects WHERE key = $1")
    assert "Seq Scan" in plan_of_lookup(site.db)
    return site.db


def test_the_keeper_renews_the_plans_of_every_process(db):
    with db.connect() as another_process:
        another_process.execute(GROW)
    assert "Seq Scan" in plan_of_lookup(db)
    analyze_grown_tables(db)
    assert "Index Scan" in plan_of_lookup(db)


def test_a_large_write_renews_the_plans_of_its_own_connection_at_once(db):
    with db.begin() as tx:
        tx.run(GROW)
    assert "Index Scan" in plan_of_lookup(db)
