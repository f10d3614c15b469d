"""Finding an account's work: the list of its batches, and its jobs' words."""

from alembic import op

revision = "0011"
down_revision = "0010"

CHANGES = """
CREATE TABLE batches (
    id text PRIMARY KEY,
    account_id bigint NOT NULL REFERENCES accounts ON DELETE CASCADE,
    seq bigint NOT NULL,
    created_at timestamptz NOT NULL
);
CREATE INDEX batches_by_account ON batches (account_id, seq);

-- Apart from the jobs, since each change of a job's status writes to every index on that table.
CREATE TABLE job_texts (
    job_id text PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
    account_id bigint NOT NULL,
    seq bigint NOT NULL,
    words text NOT NULL
);
CREATE INDEX job_texts_by_account ON job_texts (account_id, seq);

CREATE FUNCTION words_of(request json) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT left(concat_ws(' ', name, prompt, (
        SELECT string_agg(scene ->> 'prompt', ' ') FROM json_array_elements(scenes) scene)), 20000)
    FROM json_to_record(request) AS fields (name text, prompt text, scenes json)
$$;

INSERT INTO job_texts SELECT id, account_id, seq, words_of(request) FROM jobs;
INSERT INTO batches
SELECT batch_id, account_id, min(seq), min(created_at) FROM jobs WHERE batch_id IS NOT NULL GROUP BY 1, 2;

-- Triggers, so that an older API's jobs are found too, during an upgrade.
CREATE FUNCTION index_new() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO job_texts SELECT id, account_id, seq, words_of(request) FROM added;
    INSERT INTO batches
    SELECT batch_id, account_id, min(seq), min(created_at) FROM added WHERE batch_id IS NOT NULL GROUP BY 1, 2
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE TRIGGER index_new AFTER INSERT ON jobs REFERENCING NEW TABLE AS added EXECUTE FUNCTION index_new();

CREATE FUNCTION forget_batches() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    DELETE FROM batches b
    WHERE id = ANY(ARRAY(SELECT DISTINCT batch_id FROM gone)) AND NOT EXISTS (SELECT FROM jobs WHERE batch_id = b.id);
    RETURN NULL;
END $$;
CREATE TRIGGER forget_batches AFTER DELETE ON jobs REFERENCING OLD TABLE AS gone EXECUTE FUNCTION forget_batches();

-- Searching works without the extension, by reading all of an account's words.
DO $$ BEGIN
    CREATE EXTENSION IF NOT EXISTS pg_trgm;
    CREATE INDEX job_texts_by_trigram ON job_texts USING gin (words gin_trgm_ops) WITH (gin_pending_list_limit = 512);
EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR undefined_file OR undefined_object THEN
    RAISE NOTICE 'Without pg_trgm, searching many jobs is slow.';
END $$;
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
