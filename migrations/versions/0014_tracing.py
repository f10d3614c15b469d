"""Where a job's time went, which request made it, and counts of how jobs ended.

Also the order of an account's uploads, and an index for searching in any script.
"""

from alembic import op

revision = "0014"
down_revision = "0013"

CHANGES = """
ALTER TABLE jobs ADD request_id text, ADD unblocked_at timestamptz;
ALTER TABLE attempts ADD marks jsonb;
ALTER TABLE deliveries ADD request_id text;

ALTER TABLE files ADD seq bigint GENERATED ALWAYS AS IDENTITY;
CREATE INDEX files_by_account ON files (account_id, seq);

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
    wait_seconds numeric,
    render_seconds numeric,
    ended_at timestamptz NOT NULL DEFAULT now()
) WITH (autovacuum_vacuum_scale_factor = 0, vacuum_truncate = false);

CREATE TABLE ending_counts (
    model text,
    measure text,
    label text,
    jobs bigint NOT NULL,
    seconds numeric NOT NULL,
    PRIMARY KEY (model, measure, label)
);

CREATE FUNCTION count_ending() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO endings VALUES (
        NEW.model,
        NEW.error ->> 'code',
        extract(epoch FROM NEW.started_at - least(coalesce(NEW.unblocked_at, NEW.created_at), NEW.started_at)),
        CASE WHEN NEW.status = 'succeeded'
             THEN extract(epoch FROM greatest(NEW.finished_at, NEW.started_at) - NEW.started_at) END);
    RETURN NULL;
END $$;
CREATE TRIGGER count_ending AFTER UPDATE OF finished_at ON jobs
    FOR EACH ROW WHEN (OLD.finished_at IS NULL AND NEW.finished_at IS NOT NULL) EXECUTE FUNCTION count_ending();

-- Each run of one, two or three characters with no space, as a number. farm/server/jobs/search.py makes the same.
CREATE FUNCTION grams_of(words text) RETURNS bigint[] LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE COST 5000 AS $$
DECLARE
    characters text[] := string_to_array(lower(words COLLATE "C"), NULL);
BEGIN
    RETURN (
        SELECT array_agg(a) || array_agg(a | (b << 21)) FILTER (WHERE b <> 32)
               || array_agg(a | (b << 21) | (c << 42)) FILTER (WHERE b <> 32 AND c <> 32 AND greatest(a, b, c) < 11904)
        FROM (SELECT ascii(unnest(characters))::bigint AS a, ascii(unnest(characters[2:]))::bigint AS b,
                     ascii(unnest(characters[3:]))::bigint AS c) runs
        WHERE a <> 32);
END $$;
-- These two keys lie below and above every gram's.
CREATE FUNCTION range_key(account_id bigint, seq bigint) RETURNS bigint LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT -((account_id << 32) | (seq >> 14))
$$;
CREATE FUNCTION model_key(model text) RETURNS bigint LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT (1::bigint << 62) + hashtext(model)
$$;

DROP INDEX IF EXISTS job_texts_by_trigram;
ALTER TABLE job_texts ADD model text;
UPDATE job_texts SET model = jobs.model FROM jobs WHERE id = job_id;
ALTER TABLE job_texts ALTER model SET NOT NULL;
CREATE OR REPLACE FUNCTION index_new() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO job_texts SELECT id, account_id, seq, words_of(request), model FROM added;
    INSERT INTO batches
    SELECT batch_id, account_id, min(seq), min(created_at) FROM added WHERE batch_id IS NOT NULL GROUP BY 1, 2
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE INDEX job_texts_by_gram ON job_texts
    USING gin ((grams_of(words) || ARRAY[range_key(account_id, seq), model_key(model)]))
    WITH (gin_pending_list_limit = 512);
ALTER INDEX job_texts_by_gram ALTER 1 SET STATISTICS 0;
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
