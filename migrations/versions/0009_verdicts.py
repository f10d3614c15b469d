"""Verdicts on each model's speed-ups, the format of each upload, and jobs in the order that they ended."""

from alembic import op

revision = "0009"
down_revision = "0008"

CHANGES = """
CREATE TABLE verdicts (
    model text REFERENCES models,
    key text,
    revision text NOT NULL,
    verdict json NOT NULL,
    stored_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (model, key)
);

-- Replacing, reloading and removing a model each raise its version. Its files can also change under one version.
CREATE FUNCTION forget_verdicts() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM verdicts
    WHERE model = NEW.name AND (NEW.version <> OLD.version OR revision <> NEW.card ->> 'revision');
    RETURN NULL;
END $$;
CREATE TRIGGER forget_verdicts AFTER UPDATE OF version, card ON models FOR EACH ROW EXECUTE FUNCTION forget_verdicts();

ALTER TABLE files ADD format text;

CREATE INDEX jobs_finished ON jobs (account_id, status, finished_at) WHERE finished_at IS NOT NULL;
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
