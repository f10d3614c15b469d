"""Statements in Core and in SQL, and their typed rows."""

import time
from dataclasses import dataclass

import psycopg
import pytest
from sqlalchemy import bindparam, insert, select, text, update

from farm.server.db import ByIndex
from farm.server.db.schema import accounts, models
from farm.spec.job import Failure

pytestmark = pytest.mark.quick

PLANNER = "SELECT current_setting('enable_seqscan') || ' ' || current_setting('enable_sort')"


@dataclass(frozen=True)
class Account:
    name: str
    max_priority: int
    note: str = "no column"


@pytest.mark.parametrize(
    "statement",
    [
        select(accounts).where(accounts.c.name == bindparam("wanted")),
        "SELECT * FROM accounts WHERE name = %(wanted)s",
        ByIndex("SELECT * FROM accounts WHERE name = %(wanted)s"),
    ],
    ids=["core", "sql", "by index"],
)
def test_rows_are_read_alike_however_the_statement_is_written(site, statement):
    with site.db.read() as tx:
        assert tx.all(Account, statement, wanted="admin") == [
            Account("admin", tx.one(int, select(accounts.c.max_priority)))
        ]
        assert tx.one(dict, statement, wanted="admin")["name"] == "admin"
        assert tx.one(int, statement, wanted="admin") == 1
        assert tx.first(Account, statement, wanted="nobody") is None


def test_core_writes_values_as_json_and_none_as_null(site):
    demo = models.c.name == "demo"
    with site.db.begin() as tx:
        assert tx.run(update(models).where(demo).values(card=Failure(code="a", message="b"))) == 1
        assert tx.one(dict, select(models.c.card).where(demo))["card"]["message"] == "b"
        tx.run(update(models).where(demo).values(card=None))
        assert tx.one(bool, select(models.c.card.is_(None)).where(demo))


def test_core_and_sql_share_a_transaction_and_raise_the_same_errors(site):
    add = insert(accounts).values(name="twice", link_secret="", webhook_secret="")
    with pytest.raises(psycopg.errors.UniqueViolation), site.db.begin() as tx:
        assert tx.run(add) == 1
        assert tx.one(int, "SELECT count(*) FROM accounts") == 2
        tx.run(add)
    assert site.sql("SELECT name FROM accounts") == [{"name": "admin"}]


def test_the_planner_is_bent_only_where_a_statement_asks_and_until_its_transaction_ends(site):
    with site.db.read() as tx:
        for _ in range(10):  # often enough to be prepared
            assert tx.one(str, ByIndex(PLANNER)) == "off off"
            assert tx.one(str, PLANNER) == "on on"
        tx.run(ByIndex(PLANNER))
        assert tx.one(str, text(PLANNER)) == "on on"
        tx.run(ByIndex(PLANNER))
    for _ in range(10):
        with site.db.begin() as tx:
            assert tx.one(str, PLANNER) == "on on"
            assert tx.one(str, ByIndex(PLANNER)) == "off off"
            assert tx.one(str, ByIndex(PLANNER)) == "off off"


@pytest.mark.slow
def test_a_long_loop_is_not_taken_for_a_frozen_process(site):
    with site.db.begin() as tx:
        tx.run("SET LOCAL idle_in_transaction_session_timeout = '1s'")
        for pause in tx.paced([0.05] * 24):
            time.sleep(pause)
        assert tx.one(bool, "SELECT true")
