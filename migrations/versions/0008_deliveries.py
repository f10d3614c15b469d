"""Webhook deliveries by receiver, what a job's events share, and two more ways to know a repeated request."""

from alembic import op

revision = "0008"
down_revision = "0007"

CHANGES = """
-- A batch's deliveries are kept while it has jobs, as a job's are while it exists.
ALTER TABLE deliveries ADD batch_id text REFERENCES batch_webhooks ON DELETE SET NULL;
UPDATE deliveries d SET batch_id = b.batch_id FROM batch_webhooks b WHERE d.job_id IS NULL AND d.subject = b.batch_id;
CREATE INDEX deliveries_by_batch ON deliveries (batch_id) WHERE batch_id IS NOT NULL;
CREATE INDEX deliveries_to_forget ON deliveries (id) WHERE job_id IS NULL AND batch_id IS NULL AND status <> 'pending';

-- By account, host and path, so that the courier can step over one receiver's backlog. The last two are
-- hashed, since a URL can be too long for an index.
DROP INDEX deliveries_due, deliveries_in_order;
CREATE INDEX deliveries_by_receiver ON deliveries
    (account_id, hashtextextended(lanes[2], 0), hashtextextended(lanes[3], 0), due_at) WHERE status = 'pending';
CREATE INDEX deliveries_by_subject ON deliveries (subject, created_at, id);
CREATE INDEX deliveries_untried ON deliveries (subject, created_at) WHERE status = 'pending' AND failures = 0;
CREATE INDEX deliveries_in_flight ON deliveries (subject, sending_until) WHERE sending_until IS NOT NULL;

-- What would be the same in many of a job's events: its request, and each attempt that has ended.
CREATE TABLE delivery_parts (
    subject text,
    name text,
    job_id text REFERENCES jobs ON DELETE SET NULL,
    content json NOT NULL,
    PRIMARY KEY (subject, name)
);
CREATE INDEX delivery_parts_by_job ON delivery_parts (job_id);

-- A batch's key lasts as long as any of its jobs. job_ids is in the order of the request, and keeps those that
-- were deleted.
CREATE TABLE batch_keys (
    account_id bigint REFERENCES accounts,
    key text,
    digest text NOT NULL,
    batch_id text NOT NULL UNIQUE,
    job_ids text[] NOT NULL,
    PRIMARY KEY (account_id, key)
);
INSERT INTO batch_keys
SELECT i.account_id, i.key, i.digest, j.batch_id, ARRAY(SELECT id FROM jobs WHERE batch_id = j.batch_id ORDER BY seq)
FROM idempotency_keys i JOIN jobs j ON j.id = i.job_id WHERE j.batch_id IS NOT NULL;

-- Recent calls of clients that number their tries. `key` is the idempotency key that the farm gave the call.
CREATE TABLE client_tries (
    key text PRIMARY KEY,
    account_id bigint NOT NULL REFERENCES accounts,
    digest text NOT NULL,
    retry_count int NOT NULL,
    expires_at timestamptz NOT NULL
);
CREATE INDEX client_tries_by_content ON client_tries (account_id, digest, retry_count, expires_at);
CREATE INDEX client_tries_expiry ON client_tries (expires_at);
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
