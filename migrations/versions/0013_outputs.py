"""A job may wait for any one of another job's outputs."""

from alembic import op

revision = "0013"
down_revision = "0012"

CHANGES = """
ALTER TABLE waits ADD output integer;

CREATE OR REPLACE FUNCTION end_waits() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    DELETE FROM waits WHERE job_id = NEW.id;
    WITH ended AS (UPDATE waits SET outcome = NEW.status, error = NEW.error WHERE source_id = NEW.id RETURNING *)
    INSERT INTO artifacts (job_id, role, part, position, key, facts)
    SELECT w.job_id, 'input', 0, w.position, a.key, jsonb_build_object('name', w.name)
    FROM ended w JOIN artifacts a ON (a.job_id, a.role, a.part) = (NEW.id, 'output', coalesce(w.output, 0));
    RETURN NULL;
END $$;
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
