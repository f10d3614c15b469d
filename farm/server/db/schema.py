"""Every table, index and constraint, as the migrations leave them.

To change one, change it here and in a new migration: tests/server/db/test_schema.py holds the two together.
Triggers are defined in the migrations alone, and named here beside their tables.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Date,
    DateTime,
    Double,
    ForeignKey,
    Identity,
    Index,
    Integer,
    Interval,
    MetaData,
    Numeric,
    Table,
    Text,
    text,
)
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql import ARRAY

metadata = MetaData()

TIME = DateTime(timezone=True)
JSONB = postgresql.JSONB(none_as_null=True)
JSON = postgresql.JSON(none_as_null=True)
"""For users' own JSON, since `jsonb` would reorder its keys and respell its numbers."""

READY = "status = 'queued' AND not_before < '9000-01-01 00:00+00'"
"""A queued job that waits for no other job. A statement must spell it like this to use the queue's indexes."""
CLAIMABLE = "(status = 'queued' OR status = 'running' AND spare_parts > 0) AND not_before < '9000-01-01 00:00+00'"
"""Such a job, or a running one that has a part for another attempt to take."""


def required(name: str, *details: Any, default: str | None = None, **options: Any) -> Column[Any]:
    """A column that is never NULL. Its default is SQL."""
    return Column(name, *details, nullable=False, server_default=text(default) if default else None, **options)


def optional(name: str, *details: Any, default: str | None = None) -> Column[Any]:
    """A column that may be NULL. Its default is SQL."""
    return Column(name, *details, server_default=text(default) if default else None)


def primary(name: str, *details: Any) -> Column[Any]:
    """A column of the primary key."""
    return Column(name, *details, primary_key=True)


def partial_index(name: str, *columns: Any, where: str, unique: bool = False) -> Index:
    return Index(name, *columns, postgresql_where=text(where), unique=unique)


# Accounts

accounts = Table(
    "accounts",
    metadata,
    primary("id", BigInteger, Identity(always=True)),
    required("name", Text, unique=True),
    required("max_priority", Integer, default="10"),
    required("max_queued", Integer, default="100000"),
    required("max_running", Integer, default="0"),  # 0 is no limit
    required("requests_per_second", Integer, default="1000"),
    required("link_secret", Text),
    required("webhook_secret", Text),
    optional("old_webhook_secret", Text),  # still signs for a while after a rotation
    optional("old_webhook_secret_until", TIME),
    optional("budget_gpu_seconds", Double),  # for each calendar month in UTC
    required("erasing", Boolean, default="false"),  # it has no keys, and its rows are being deleted
)

# The accounts that may use the model or the LoRA of this name. With no row here, all may.
restrictions = Table(
    "restrictions",
    metadata,
    primary("kind", Text, CheckConstraint("kind IN ('model', 'lora')")),
    primary("name", Text),
    required("account_ids", ARRAY(BigInteger)),
)

keys = Table(
    "keys",
    metadata,
    primary("id", Text),
    required("account_id", BigInteger, ForeignKey("accounts.id")),
    required("sha256", Text, unique=True),
    required("hint", Text),
    required("admin", Boolean),
    required("created_at", TIME, default="now()"),
    optional("revoked_at", TIME),
)

# Tokens that stand for a key in the dashboard: a sign-in link's until it is used, and a browser's cookie.
sessions = Table(
    "sessions",
    metadata,
    primary("sha256", Text),
    required("kind", Text, CheckConstraint("kind IN ('link', 'cookie')")),
    required("key_id", Text, ForeignKey("keys.id", ondelete="CASCADE")),
    required("expires_at", TIME),
    Index("sessions_expiry", "expires_at"),
)

# GPU time by day. Each change appends a row, and the keeper folds the rows together. It outlives the jobs.
usage = Table(
    "usage",
    metadata,
    required("account_id", BigInteger),
    required("model", Text),
    required("day", Date, default="(now() AT TIME ZONE 'UTC')::date"),
    required("gpu_seconds", Double),
    required("succeeded", BigInteger),
    required("folded", Boolean, default="false"),
    partial_index("usage_by_day", "day", "account_id", "model", where="folded", unique=True),
    partial_index("usage_by_account", "account_id", "day", where="folded"),
    partial_index("usage_to_fold", "day", where="NOT folded"),
)

# Models

models = Table(
    "models",
    metadata,
    primary("name", Text),
    required("source", Text),
    required("options", JSONB),
    required("preset", Boolean),
    required("version", Integer, default="1"),
    optional("card", JSON),  # written by the first worker that loads this version
    optional("key", Text, ForeignKey("objects.key")),  # an uploaded model's manifest
    # A removed model keeps its row: finished jobs refer to it, and its version must never start again from 1.
    required("removed", Boolean, default="false"),
    required("paused", Boolean, default="false"),
)

# What a worker found when it compared a model's speed-ups with the stock path. The trigger `forget_verdicts` deletes
# a model's rows when its version or its card's revision changes.
verdicts = Table(
    "verdicts",
    metadata,
    primary("model", Text, ForeignKey("models.name")),
    primary("key", Text),
    required("revision", Text),
    required("verdict", JSON),
    required("stored_at", TIME, default="clock_timestamp()"),
)

loras = Table(
    "loras",
    metadata,
    primary("name", Text),
    required("key", Text, ForeignKey("objects.key")),
    required("bundle", Text),
    required("experts", ARRAY(Text)),
    required("bytes", BigInteger),
    optional("about", Text),
    required("pinned", Boolean),
    required("created_at", TIME, default="now()"),
    Index("loras_key_idx", "key"),
)

# Jobs

# Triggers: `final_is_final` refuses to change the status of a job that has ended. `tally_new`, `tally_change` and
# `tally_gone` keep `tallies`. `end_waits` tells `waits` that a job has ended, and hands its output on.
# `count_ending` adds a row to `endings`.
jobs = Table(
    "jobs",
    metadata,
    primary("id", Text),
    required("seq", BigInteger, Identity(always=True)),  # the order of submission
    required("account_id", BigInteger, ForeignKey("accounts.id")),
    optional("batch_id", Text),
    optional("retry_of", Text),
    optional("request_id", Text),  # of the call to the API that made it
    # What was asked for
    required("model", Text, ForeignKey("models.name")),
    required("request", JSON),
    required("priority", Integer),
    required("shape", Text),  # jobs of one shape can share denoiser calls
    required("work", Double, default="0"),  # megapixels, times frames, times steps
    required("needs_mb", Integer, default="0"),  # of GPU memory
    optional("deadline_at", TIME),
    optional("retention", Interval),
    # Where it stands
    required("status", Text, default="'queued'"),
    required("created_at", TIME, default="now()"),
    required("not_before", TIME, default="now()"),  # the year 9000 while it waits for another job
    optional("unblocked_at", TIME),  # when it stopped waiting for other jobs, if it did wait
    optional("started_at", TIME),
    optional("finished_at", TIME),
    optional("expires_at", TIME),
    required("progress", JSONB, default="'{}'"),
    optional("announced_at", TIME),  # when its progress last went to a webhook
    optional("metrics", JSONB),
    optional("error", JSONB),
    required("gpu_seconds", Double, default="0"),  # of its closed attempts
    # Its attempts
    required("attempt", Integer, default="0"),  # the number of the latest
    optional("lease_until", TIME),  # while it is split, no later than any of its parts' leases
    optional("edition", Text),  # the fingerprint of the model that its stored work came from
    required("checkpoint", BigInteger, default="0"),
    required("repairs", Integer, default="0"),  # how often its stored work was found damaged
    required("crashes", Integer, default="0"),
    required("losses", Integer, default="0"),
    required("thrift", Integer, default="0"),  # a MemoryMode
    required("excused_attempt", Integer, default="0"),  # those up to this were open at a setback, and share its cost
    # Its parts
    required("parts", Integer, default="1"),  # with more than one it is split, and has rows in `parts`
    required("held_parts", Integer, default="0"),
    required("held_seconds", Double, default="0"),  # of GPU time, that their open attempts have used
    required("spare_parts", Integer, default="0"),  # that may start; while it is queued, less the first
    CheckConstraint("status IN ('queued', 'running', 'succeeded', 'failed', 'canceled')"),
    CheckConstraint("(finished_at IS NULL) = (status IN ('queued', 'running'))"),
    CheckConstraint("(lease_until IS NOT NULL) = (status = 'running')"),
    CheckConstraint("(error IS NOT NULL) = (status = 'failed')"),
    # For the queue
    partial_index("jobs_lanes", "model", "account_id", text("priority DESC"), "seq", where=CLAIMABLE),
    partial_index("jobs_with_spare_parts", "status", "model", where="spare_parts > 0"),
    partial_index("jobs_rank", "account_id", text("(-priority)"), "seq", where=READY),
    partial_index("jobs_oldest", "model", "not_before", where=READY),
    partial_index("jobs_running", "seq", where="status = 'running'"),
    partial_index("jobs_started", "account_id", "started_at", where="started_at IS NOT NULL"),
    # For lists
    Index("jobs_by_account", "account_id", "seq"),
    Index("jobs_by_status", "account_id", "status", "seq"),
    Index("jobs_by_model", "account_id", "model", "seq"),
    partial_index("jobs_by_batch", "batch_id", "seq", where="batch_id IS NOT NULL"),
    partial_index("jobs_finished", "account_id", "status", "finished_at", where="finished_at IS NOT NULL"),
    partial_index("jobs_retries", "retry_of", "seq", where="retry_of IS NOT NULL"),
    # For the keeper
    partial_index("jobs_open_by_batch", "batch_id", where="batch_id IS NOT NULL AND finished_at IS NULL"),
    partial_index("jobs_deadline", "deadline_at", where="deadline_at IS NOT NULL AND finished_at IS NULL"),
    partial_index("jobs_expiry", "expires_at", where="expires_at IS NOT NULL"),
)

# The trigger `index_new` on `jobs` fills these two, and `forget_batches` deletes a batch with its last job.
batches = Table(
    "batches",
    metadata,
    primary("id", Text),
    required("account_id", BigInteger, ForeignKey("accounts.id", ondelete="CASCADE")),
    required("seq", BigInteger),  # its first job's
    required("created_at", TIME),
    Index("batches_by_account", "account_id", "seq"),
)

# It also has the index `job_texts_by_gram`, on functions that a migration defines. See jobs/search.py.
job_texts = Table(
    "job_texts",
    metadata,
    primary("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE")),
    required("account_id", BigInteger),
    required("seq", BigInteger),
    required("words", Text),  # its name and prompts
    required("model", Text),
    Index("job_texts_by_account", "account_id", "seq"),
)

attempts = Table(
    "attempts",
    metadata,
    primary("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE")),
    primary("number", Integer),
    required("worker", Text),
    optional("part", Integer),  # of a split job
    required("checkpoint_before", BigInteger),  # the job's or the part's checkpoint when this attempt began
    required("started_at", TIME, default="now()"),
    optional("finished_at", TIME),
    optional("outcome", Text),
    optional("cause", Text),
    optional("marks", JSONB),  # [seconds since it started, phase] for each change; null until its worker says
    CheckConstraint("(finished_at IS NULL) = (outcome IS NULL)"),
    partial_index("one_open_attempt", "job_id", text("coalesce(part, -1)"), where="finished_at IS NULL", unique=True),
)

# What a split job has for each of its parts, in place of its own lease and checkpoint.
parts = Table(
    "parts",
    metadata,
    primary("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE")),
    primary("number", Integer),
    required("done", Boolean, default="false"),
    optional("attempt", Integer),  # the open one that holds it
    optional("worker", Text),
    optional("lease_until", TIME),
    required("checkpoint", BigInteger, default="0"),
    optional("share", Double),  # of the job's work; known once an attempt has begun it
    optional("progress", JSONB),
    optional("metrics", JSONB),  # of its latest attempt
    CheckConstraint("(attempt IS NULL) = (lease_until IS NULL)"),
    CheckConstraint("NOT done OR attempt IS NULL"),
)

idempotency_keys = Table(
    "idempotency_keys",
    metadata,
    primary("account_id", BigInteger, ForeignKey("accounts.id")),
    primary("key", Text),
    required("digest", Text),  # of the request that first used the key
    required("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE")),
    Index("idempotency_keys_job_id_idx", "job_id"),
)

# A batch's idempotency key, which lasts as long as any of its jobs.
batch_keys = Table(
    "batch_keys",
    metadata,
    primary("account_id", BigInteger, ForeignKey("accounts.id")),
    primary("key", Text),
    required("digest", Text),
    required("batch_id", Text, unique=True),
    required("job_ids", ARRAY(Text)),  # in the order of the request, deleted jobs too
)

# Recent calls of clients that number their tries, but send no idempotency key.
client_tries = Table(
    "client_tries",
    metadata,
    primary("key", Text),  # the idempotency key that the farm gave the call
    required("account_id", BigInteger, ForeignKey("accounts.id")),
    required("digest", Text),
    required("retry_count", Integer),  # of its latest try
    required("expires_at", TIME),
    Index("client_tries_by_content", "account_id", "digest", "retry_count", "expires_at"),
    Index("client_tries_expiry", "expires_at"),
)

# An input that another job has yet to make. `outcome` and `error` are that job's, once it has ended.
waits = Table(
    "waits",
    metadata,
    primary("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE")),
    primary("position", Integer),
    required("name", Text),
    required("source_id", Text),
    optional("outcome", Text),
    optional("error", JSONB),
    optional("output", Integer),  # null stands for the first
    Index("waits_by_source", "source_id"),
    partial_index("waits_over", "job_id", where="outcome IS NOT NULL"),
)

# The queue

# The size of the queue. Each change appends a row, so that no two transactions wait on a counter, and the keeper
# folds the rows together.
tallies = Table(
    "tallies",
    metadata,
    required("account_id", BigInteger),
    required("model", Text),
    required("priority", Integer),
    required("queued", BigInteger),
    required("blocked", BigInteger),  # jobs that wait for other jobs
    required("work", Double),
)

# GPU-seconds for a unit of work. The shape '' stands for all of a model's.
timings = Table(
    "timings",
    metadata,
    primary("model", Text),
    primary("shape", Text),
    required("latest", ARRAY(Double)),
    required("rate", Double),  # the median of the latest
    required("observed_at", TIME, default="now()"),
)

# Monitoring. These name no account, and outlive the jobs.

# A row for each job that has just ended. The keeper folds them into `ending_counts`.
endings = Table(
    "endings",
    metadata,
    required("model", Text),
    optional("error_code", Text),
    optional("wait_seconds", Numeric),  # null if it never started
    optional("render_seconds", Numeric),  # null unless it succeeded
    required("ended_at", TIME, default="now()"),
)

ending_counts = Table(
    "ending_counts",
    metadata,
    primary("model", Text),
    primary("measure", Text),  # 'failures', 'wait' or 'render'
    primary("label", Text),  # an error's code, or the upper bound of a histogram's bucket
    required("jobs", BigInteger),
    required("seconds", Numeric),  # a sum of floats could fall when it is folded, which Prometheus takes for a restart
)

# The fleet

# Each worker writes its own row, with every heartbeat. The trigger `time_load` keeps `loading_since`.
workers = Table(
    "workers",
    metadata,
    primary("id", Text),
    required("state", Text),
    required("alive_until", TIME),
    optional("device", Text),
    required("gpu_memory_mb", Integer),
    required("memory_mb", Integer, default="0"),
    optional("model", Text),
    required("models", JSONB, default="'{}'"),  # where each loaded model is
    required("declined", JSONB, default="'{}'"),  # by model, why it doesn't take it
    required("unfit", JSONB),  # by model, why it can't run it now
    required("unfit_versions", JSONB),  # by model, the version that it couldn't load
    required("notes", JSONB),
    optional("download", JSONB),
    optional("loading_since", TIME),
    required("jobs", JSONB, default="'[]'"),
    optional("helping", Text),  # another worker's job
    required("profiling", Boolean, default="false"),
    optional("busy_seconds", Double),  # until it should be free
    # Who has its GPU
    optional("turn_account", BigInteger),
    optional("turn_tier", Integer),
    optional("turn_seconds", Double),
)

# What admins have told workers to do.
commands = Table(
    "commands",
    metadata,
    primary("id", Text),
    required("seq", BigInteger, Identity(always=True)),
    required("account_id", BigInteger, ForeignKey("accounts.id")),
    required("worker", Text),
    required("action", Text),
    optional("model", Text),
    required("created_at", TIME, default="now()"),
    optional("finished_at", TIME),
    optional("error", Text),
    optional("file_id", Text),
    Index("commands_by_worker", "worker", "seq"),
)

invites = Table(
    "invites",
    metadata,
    primary("id", Text),  # also the name of its Postgres role and its Redis user
    required("name", Text),
    required("redis_sha256", Text),
    optional("garage_key", Text),
    required("created_at", TIME, default="now()"),
    required("revoked", Boolean, default="false"),
)

# Storage

# Every key that this farm may have written to the bucket. The keeper looks at one when `sweep_at` comes. The trigger
# `let_go` sets that when a row of `artifacts`, `files`, `holds`, `loras` or `models` stops referring to the key.
objects = Table(
    "objects",
    metadata,
    primary("key", Text),
    optional("job_id", Text),  # with `attempt`, who is writing it
    optional("attempt", Integer),
    optional("sweep_at", TIME),
    # Weights are found by their hash, which is set once they are whole and cleared before they are deleted.
    optional("sha256", Text),
    optional("keep_until", TIME),  # an upload of weights counts on it until then
    required("damaged", Boolean, default="false"),  # weights that were read back wrong
    # What was written, which reads are checked against. Rows from before revision 0007 may have neither.
    optional("bytes", BigInteger),
    optional("content_sha256", Text),
    partial_index("objects_to_sweep", "sweep_at", where="sweep_at IS NOT NULL"),
    partial_index("objects_by_hash", "sha256", where="sha256 IS NOT NULL", unique=True),
)

# The objects that a job needs or has made.
artifacts = Table(
    "artifacts",
    metadata,
    primary("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE")),
    primary("role", Text),
    primary("part", Integer),
    primary("position", Integer),
    required("key", Text, ForeignKey("objects.key")),
    required("facts", JSONB),
    CheckConstraint(
        "role IN ('input', 'lora', 'journal', 'carry', 'stream', 'piece', 'sound', 'preview', 'output', 'poster',"
        " 'unlisted')"
    ),
    Index("artifacts_key_idx", "key"),
)

# What users have uploaded.
files = Table(
    "files",
    metadata,
    primary("id", Text),
    required("account_id", BigInteger, ForeignKey("accounts.id")),
    required("key", Text, ForeignKey("objects.key"), unique=True),
    required("bytes", BigInteger),
    optional("expires_at", TIME),
    optional("format", Text),  # told from its first bytes; null if an earlier release stored it
    required("seq", BigInteger, Identity(always=True)),  # the order of uploading
    Index("files_by_account", "account_id", "seq"),
    partial_index("files_expiry", "expires_at", where="expires_at IS NOT NULL"),
)

# A file that came inside a job's request. The trigger `delete_unowned_file` deletes it with its last row here.
job_files = Table(
    "job_files",
    metadata,
    primary("job_id", Text, ForeignKey("jobs.id", ondelete="CASCADE")),
    primary("file_id", Text, ForeignKey("files.id", ondelete="CASCADE")),
    Index("job_files_by_file", "file_id"),
)

# A bundle's manifest keeps the objects that it lists.
holds = Table(
    "holds",
    metadata,
    primary("holder", Text, ForeignKey("objects.key", ondelete="CASCADE")),
    primary("key", Text, ForeignKey("objects.key")),
    Index("holds_key_idx", "key"),
)

# Webhooks

# The outbox. A row holds the job as it then was, so that it can outlive the job.
deliveries = Table(
    "deliveries",
    metadata,
    primary("id", Text),
    required("account_id", BigInteger, ForeignKey("accounts.id")),
    optional("job_id", Text, ForeignKey("jobs.id", ondelete="SET NULL")),
    optional("batch_id", Text, ForeignKey("batch_webhooks.batch_id", ondelete="SET NULL")),
    required("subject", Text),  # the job's or the batch's id, kept for good: one subject's events leave in order
    required("type", Text),
    required("url", Text),
    required("lanes", ARRAY(Text)),  # its receiver: the account, that with the host, and that with the path
    required("record", JSON),
    optional("request_id", Text),  # its job's, or that of its batch's jobs
    required("status", Text, default="'pending'"),
    required("created_at", TIME, default="clock_timestamp()"),
    required("trying_since", TIME, default="now()"),
    required("failures", Integer, default="0"),
    optional("due_at", TIME, default="clock_timestamp()"),
    optional("sending_until", TIME),
    required("tries", JSONB, default="'[]'"),
    CheckConstraint("status IN ('pending', 'delivered', 'failed')"),
    CheckConstraint("(due_at IS NOT NULL) = (status = 'pending')"),
    partial_index(
        "deliveries_by_receiver",
        "account_id",
        text("hashtextextended(lanes[2], 0)"),
        text("hashtextextended(lanes[3], 0)"),
        "due_at",
        where="status = 'pending'",
    ),
    partial_index("deliveries_untried", "subject", "created_at", where="status = 'pending' AND failures = 0"),
    partial_index("deliveries_in_flight", "subject", "sending_until", where="sending_until IS NOT NULL"),
    partial_index("deliveries_to_forget", "id", where="job_id IS NULL AND batch_id IS NULL AND status <> 'pending'"),
    partial_index("deliveries_by_batch", "batch_id", where="batch_id IS NOT NULL"),
    Index("deliveries_by_subject", "subject", "created_at", "id"),
    Index("deliveries_job_id_idx", "job_id"),
)

# What would be the same in many of a job's events: its request, and each attempt that has ended.
delivery_parts = Table(
    "delivery_parts",
    metadata,
    primary("subject", Text),
    primary("name", Text),
    optional("job_id", Text, ForeignKey("jobs.id", ondelete="SET NULL")),
    required("content", JSON),
    Index("delivery_parts_by_job", "job_id"),
)

batch_webhooks = Table(
    "batch_webhooks",
    metadata,
    primary("batch_id", Text),
    required("account_id", BigInteger, ForeignKey("accounts.id")),
    required("url", Text),
    required("announced", Boolean, default="false"),
    partial_index("batches_to_announce", "batch_id", where="NOT announced"),
)
