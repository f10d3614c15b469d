"""A size and a hash for every stored object, and the files that go with their jobs."""

from alembic import op

revision = "0007"
down_revision = "0006"

CHANGES = """
-- `bytes` and `content_sha256` say what was written. Older rows have neither. `sha256` stays the address of weights.
ALTER TABLE objects
    ADD content_sha256 text,
    ADD damaged boolean NOT NULL DEFAULT false,  -- weights that were read back wrong
    ADD keep_until timestamptz;  -- an upload of weights counts on it

CREATE OR REPLACE FUNCTION offer_to_sweep() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    UPDATE objects SET sweep_at = greatest(now(), keep_until) WHERE key = OLD.key;
    RETURN NULL;
END $$;

-- How often its stored work was found damaged.
ALTER TABLE jobs ADD repairs int NOT NULL DEFAULT 0;

-- A file that came inside a job's request. It goes with the last of that job and its retries.
CREATE TABLE job_files (
    job_id text REFERENCES jobs ON DELETE CASCADE,
    file_id text REFERENCES files ON DELETE CASCADE,
    PRIMARY KEY (job_id, file_id)
);
CREATE INDEX job_files_by_file ON job_files (file_id);

-- Without the lock, two jobs that are deleted at once would each leave the file to the other.
CREATE FUNCTION delete_unowned_file() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM FROM files WHERE id = OLD.file_id FOR UPDATE;
    DELETE FROM files WHERE id = OLD.file_id AND NOT EXISTS (SELECT FROM job_files WHERE file_id = OLD.file_id);
    RETURN NULL;
END $$;
CREATE TRIGGER delete_unowned_file AFTER DELETE ON job_files FOR EACH ROW EXECUTE FUNCTION delete_unowned_file();
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
