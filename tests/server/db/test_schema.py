"""The migrations make exactly the tables that schema.py describes."""

import pytest
from sqlalchemy.schema import CreateIndex, CreateTable

from farm.server.db import schema

pytestmark = pytest.mark.quick

TABLES = """(SELECT oid, relname FROM pg_class
             WHERE relnamespace = current_schema()::regnamespace AND relkind = 'r' AND relname <> 'alembic_version')"""
CATALOGS = {
    "columns": f"""
        SELECT concat_ws(' ', relname, attname, format_type(atttypid, atttypmod),
                         CASE WHEN attnotnull THEN 'NOT NULL' END, 'DEFAULT ' || pg_get_expr(adbin, adrelid),
                         'IDENTITY ' || nullif(attidentity::text, ''), 'GENERATED ' || nullif(attgenerated::text, ''))
        FROM {TABLES} t JOIN pg_attribute ON attrelid = t.oid AND attnum > 0 AND NOT attisdropped
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)""",
    # NOT VALID only spared a migration the scan of rows that were known to pass.
    "constraints": f"""
        SELECT relname || ' ' || replace(pg_get_constraintdef(c.oid), ' NOT VALID', '')
        FROM {TABLES} t JOIN pg_constraint c ON conrelid = t.oid""",
    "indexes": f"""
        SELECT replace(pg_get_indexdef(indexrelid), ' ON ' || current_schema() || '.', ' ON ')
        FROM {TABLES} t JOIN pg_index ON indrelid = t.oid
        WHERE indexrelid::regclass::text <> 'job_texts_by_gram'""",
}


def read_catalogs(tx):
    return {f"{kind}: {line}" for kind, statement in CATALOGS.items() for line in tx.all(str, statement)}


def test_the_migrations_make_exactly_the_schema(site):
    with site.db.begin() as tx:
        migrated = read_catalogs(tx)
        tx.run("CREATE SCHEMA described; SET LOCAL search_path = described")
        for table in schema.metadata.sorted_tables:
            tx.run(CreateTable(table))
            for index in table.indexes:
                tx.run(CreateIndex(index))
        described = read_catalogs(tx)
    assert "columns: jobs priority integer NOT NULL" in migrated
    differences = [f"only in the migrations, {line}" for line in sorted(migrated - described)]
    differences += [f"only in schema.py, {line}" for line in sorted(described - migrated)]
    assert not differences, "\n".join(differences)
