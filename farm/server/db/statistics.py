"""Keeps the planner's statistics in step with tables that grow quickly."""

from farm.server.db.database import Database
from farm.server.db.schema import metadata

SMALL_PAGES = 32
"""Scanning a table of this many pages costs little more than using its index."""

OUTGROWN = f"""
SELECT relname FROM pg_class
WHERE oid = ANY(%(tables)s::regclass[]) AND pg_has_role(relowner, 'USAGE')
  AND pg_relation_size(oid) / current_setting('block_size')::int > greatest(2 * relpages, {SMALL_PAGES})"""


def analyze_grown_tables(db: Database) -> None:
    """Analyze each table that has doubled since it was last analyzed. The keeper calls this every second.

    A prepared statement keeps its plan until its table is analyzed, and a plan made for a small table scans all of it.
    Autovacuum would come only within a minute.
    """
    with db.read() as tx:
        outgrown = tx.all(str, OUTGROWN, tables=list(metadata.tables))
    for table in outgrown:
        with db.begin(long=True) as tx:
            tx.run(f"ANALYZE (SKIP_LOCKED) {table}")
