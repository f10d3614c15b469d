"""Scheduling, stages, usage, and commands to workers.

Tallies and stages are kept by triggers, so that they stay right while older processes still write to these tables.
"""

from alembic import op

revision = "0004"
down_revision = "0003"

READY = "status = 'queued' AND not_before < '9000-01-01 00:00+00'"

CHANGES = f"""
ALTER TABLE jobs
    ADD work float NOT NULL DEFAULT 0,
    ADD needs_mb int NOT NULL DEFAULT 0,  -- of GPU memory
    ADD gpu_seconds float NOT NULL DEFAULT 0;  -- of its closed attempts
ALTER TABLE accounts ADD max_running int NOT NULL DEFAULT 0;
ALTER TABLE models ADD paused boolean NOT NULL DEFAULT false;
ALTER TABLE workers
    ADD declined jsonb NOT NULL DEFAULT '{{}}',
    ADD models jsonb NOT NULL DEFAULT '{{}}',
    ADD memory_mb int NOT NULL DEFAULT 0,
    ADD download jsonb,
    ADD jobs jsonb NOT NULL DEFAULT '[]',
    ADD profiling boolean NOT NULL DEFAULT false,
    ADD busy_seconds float;

-- A job that waits for another has a not_before that never comes, which keeps it out of these three.
DROP INDEX jobs_queue, jobs_queue_by_model;
CREATE INDEX jobs_lanes ON jobs (model, account_id, priority DESC, seq) WHERE {READY};
CREATE INDEX jobs_rank ON jobs (account_id, (-priority), seq) WHERE {READY};
CREATE INDEX jobs_oldest ON jobs (model, not_before) WHERE {READY};
CREATE INDEX jobs_started ON jobs (account_id, started_at) WHERE started_at IS NOT NULL;
CREATE INDEX jobs_retries ON jobs (retry_of, seq) WHERE retry_of IS NOT NULL;
CREATE INDEX jobs_open_by_batch ON jobs (batch_id) WHERE batch_id IS NOT NULL AND finished_at IS NULL;
ALTER TABLE jobs SET (autovacuum_vacuum_scale_factor = 0.02);

-- The size of the queue. Each change appends a row, so that no two transactions wait on a counter, and the keeper
-- folds the rows together.
CREATE TABLE tallies (
    account_id bigint NOT NULL,
    model text NOT NULL,
    priority int NOT NULL,
    queued bigint NOT NULL,
    blocked bigint NOT NULL,
    work float NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, vacuum_truncate = false);
INSERT INTO tallies SELECT account_id, model, priority, count(*), 0, 0 FROM jobs WHERE {READY} GROUP BY 1, 2, 3;

CREATE FUNCTION tally_new() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO tallies
    SELECT account_id, model, priority, count(*) FILTER (WHERE ready), count(*) FILTER (WHERE NOT ready),
           sum(work * ready::int)
    FROM (SELECT *, {READY} AS ready FROM added WHERE status = 'queued') j GROUP BY 1, 2, 3;
    RETURN NULL;
END $$;
CREATE FUNCTION tally_change() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO tallies
    SELECT account_id, model, priority, sign * ready::int, sign * (NOT ready)::int, sign * work * ready::int
    FROM (SELECT *, {READY} AS ready FROM (SELECT (OLD).*, -1 AS sign UNION ALL SELECT (NEW).*, 1) sides) j
    WHERE status = 'queued';
    RETURN NULL;
END $$;
CREATE TRIGGER tally_new AFTER INSERT ON jobs REFERENCING NEW TABLE AS added EXECUTE FUNCTION tally_new();
CREATE TRIGGER tally_change AFTER UPDATE OF status, not_before, priority ON jobs
    FOR EACH ROW WHEN ('queued' IN (OLD.status, NEW.status)) EXECUTE FUNCTION tally_change();
CREATE TRIGGER tally_gone AFTER DELETE ON jobs
    FOR EACH ROW WHEN (OLD.status = 'queued') EXECUTE FUNCTION tally_change();

-- An input that another job has yet to make. `outcome` and `error` are that job's, once it has ended.
CREATE TABLE waits (
    job_id text REFERENCES jobs ON DELETE CASCADE,
    position int,
    name text NOT NULL,
    source_id text NOT NULL,
    outcome text,
    error jsonb,
    PRIMARY KEY (job_id, position)
);
CREATE INDEX waits_by_source ON waits (source_id);
CREATE INDEX waits_over ON waits (job_id) WHERE outcome IS NOT NULL;

-- The output is handed on in the transaction that publishes it, so deleting its job can't come between.
CREATE FUNCTION end_waits() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    DELETE FROM waits WHERE job_id = NEW.id;
    WITH ended AS (UPDATE waits SET outcome = NEW.status, error = NEW.error WHERE source_id = NEW.id RETURNING *)
    INSERT INTO artifacts (job_id, role, part, position, key, facts)
    SELECT w.job_id, 'input', 0, w.position, a.key, jsonb_build_object('name', w.name)
    FROM ended w JOIN artifacts a ON (a.job_id, a.role, a.part) = (NEW.id, 'output', 0);
    RETURN NULL;
END $$;
CREATE TRIGGER end_waits AFTER UPDATE OF status ON jobs
    FOR EACH ROW WHEN (NEW.finished_at IS NOT NULL) EXECUTE FUNCTION end_waits();

CREATE TABLE batch_webhooks (
    batch_id text PRIMARY KEY,
    account_id bigint NOT NULL REFERENCES accounts,
    url text NOT NULL,
    announced boolean NOT NULL DEFAULT false
);
CREATE INDEX batches_to_announce ON batch_webhooks (batch_id) WHERE NOT announced;

-- GPU-seconds for a unit of work. The shape '' stands for all of a model's.
CREATE TABLE timings (
    model text,
    shape text,
    latest float[] NOT NULL,
    rate float NOT NULL,
    PRIMARY KEY (model, shape)
);

-- Appended to and folded, like the tallies. It outlives the jobs.
CREATE TABLE usage (
    account_id bigint NOT NULL,
    model text NOT NULL,
    day date NOT NULL DEFAULT (now() AT TIME ZONE 'UTC')::date,
    gpu_seconds float NOT NULL,
    succeeded bigint NOT NULL,
    folded boolean NOT NULL DEFAULT false
);
CREATE UNIQUE INDEX usage_by_day ON usage (day, account_id, model) WHERE folded;
CREATE INDEX usage_to_fold ON usage (day) WHERE NOT folded;

CREATE TABLE commands (
    id text PRIMARY KEY,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    account_id bigint NOT NULL REFERENCES accounts,
    worker text NOT NULL,
    action text NOT NULL,
    model text,
    created_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz,
    error text,
    file_id text
);
CREATE INDEX commands_by_worker ON commands (worker, seq);

CREATE TABLE invites (
    id text PRIMARY KEY,  -- also the name of its Postgres role and its Redis user
    name text NOT NULL,
    redis_sha256 text NOT NULL,
    garage_key text,
    created_at timestamptz NOT NULL DEFAULT now(),
    revoked boolean NOT NULL DEFAULT false
);

-- The first release's processes hold prepared `SELECT *` statements, which fail once a table is wider. They ride out
-- a closed connection, so close theirs. They alone have no application name; psql and pg_dump give one.
SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND usename = current_user
AND backend_type = 'client backend' AND application_name = '' AND pid <> pg_backend_pid();
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
