"""Where a job's time went, which request made it, and counts of how jobs ended."""

from alembic import op

revision = "0014"
down_revision = "0013"

CHANGES = """
ALTER TABLE jobs ADD request_id text, ADD unblocked_at timestamptz;
ALTER TABLE attempts ADD marks jsonb;
ALTER TABLE deliveries ADD request_id text;

ALTER TABLE workers ADD loading_since timestamptz;
CREATE FUNCTION time_load() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    NEW.loading_since := CASE WHEN (OLD.state, OLD.model) = (NEW.state, NEW.model)
                              THEN OLD.loading_since ELSE now() END;
    RETURN NEW;
END $$;
CREATE TRIGGER time_load BEFORE INSERT OR UPDATE ON workers
    FOR EACH ROW WHEN (NEW.state = 'loading') EXECUTE FUNCTION time_load();

CREATE TABLE endings (
    model text NOT NULL,
    error_code text,
    wait_seconds float,
    render_seconds float
) WITH (autovacuum_vacuum_scale_factor = 0, vacuum_truncate = false);

CREATE TABLE ending_counts (
    model text,
    measure text,
    label text,
    jobs bigint NOT NULL,
    seconds float NOT NULL,
    PRIMARY KEY (model, measure, label)
);
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
