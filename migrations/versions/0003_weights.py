"""LoRAs, uploaded models and previews."""

from alembic import op

revision = "0003"
down_revision = "0002"

CHANGES = """
-- Every row passed the narrower check, so NOT VALID spares only a scan under the table's lock.
ALTER TABLE artifacts DROP CONSTRAINT artifacts_role_check, ADD CONSTRAINT artifacts_role_check CHECK (role IN (
    'input', 'lora', 'journal', 'carry', 'stream', 'piece', 'sound', 'preview', 'output', 'poster')) NOT VALID;

-- Weights are found by their hash, which is set once they are whole and cleared before they are deleted.
ALTER TABLE objects ADD sha256 text, ADD bytes bigint;
CREATE UNIQUE INDEX objects_by_hash ON objects (sha256) WHERE sha256 IS NOT NULL;

-- A bundle's manifest keeps the pieces that it lists.
CREATE TABLE holds (
    holder text REFERENCES objects ON DELETE CASCADE,
    key text REFERENCES objects,
    PRIMARY KEY (holder, key)
);
CREATE INDEX ON holds (key);

CREATE TABLE loras (
    name text PRIMARY KEY,
    key text NOT NULL REFERENCES objects,
    bundle text NOT NULL,
    experts text[] NOT NULL,
    bytes bigint NOT NULL,
    about text,
    pinned boolean NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON loras (key);

-- A removed model keeps its row: finished jobs refer to it, and its version must never start again from 1.
ALTER TABLE models ADD key text REFERENCES objects, ADD removed boolean NOT NULL DEFAULT false;

CREATE TRIGGER let_go AFTER DELETE ON holds FOR EACH ROW EXECUTE FUNCTION offer_to_sweep();
CREATE TRIGGER let_go AFTER DELETE OR UPDATE OF key ON loras FOR EACH ROW EXECUTE FUNCTION offer_to_sweep();
CREATE TRIGGER let_go AFTER DELETE OR UPDATE OF key ON models FOR EACH ROW EXECUTE FUNCTION offer_to_sweep();
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
