"""Jobs whose parts render on several workers at once.

A job from before has one part, and so is rendered as it was, by older workers too.
"""

from alembic import op

revision = "0010"
down_revision = "0009"

CHANGES = """
ALTER TABLE jobs
    ADD parts int NOT NULL DEFAULT 1,
    ADD held_parts int NOT NULL DEFAULT 0,
    ADD held_seconds float NOT NULL DEFAULT 0,
    ADD spare_parts int NOT NULL DEFAULT 0,
    ADD excused_attempt int NOT NULL DEFAULT 0;

-- An older worker's test for a queued job implies this one, so it goes on using the index.
DROP INDEX jobs_lanes;
CREATE INDEX jobs_lanes ON jobs (model, account_id, priority DESC, seq)
    WHERE (status = 'queued' OR status = 'running' AND spare_parts > 0) AND not_before < '9000-01-01 00:00+00';
CREATE INDEX jobs_with_spare_parts ON jobs (status, model) WHERE spare_parts > 0;

ALTER TABLE attempts ADD part int;
DROP INDEX one_open_attempt;
CREATE UNIQUE INDEX one_open_attempt ON attempts (job_id, coalesce(part, -1)) WHERE finished_at IS NULL;

ALTER TABLE artifacts DROP CONSTRAINT artifacts_role_check, ADD CONSTRAINT artifacts_role_check CHECK (role IN (
    'input', 'lora', 'journal', 'carry', 'stream', 'piece', 'sound', 'preview', 'output', 'poster', 'unlisted'
)) NOT VALID;

CREATE TABLE parts (
    job_id text REFERENCES jobs ON DELETE CASCADE,
    number int,
    done boolean NOT NULL DEFAULT false,
    attempt int,
    worker text,
    lease_until timestamptz,
    checkpoint bigint NOT NULL DEFAULT 0,
    share float,
    progress jsonb,
    metrics jsonb,
    PRIMARY KEY (job_id, number),
    CHECK ((attempt IS NULL) = (lease_until IS NULL)),
    CHECK (NOT done OR attempt IS NULL)
);
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
