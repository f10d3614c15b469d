"""Budgets, erasing an account, and models and LoRAs that are private to some accounts."""

from alembic import op

revision = "0012"
down_revision = "0011"

CHANGES = """
ALTER TABLE accounts
    ADD budget_gpu_seconds float,
    ADD erasing boolean NOT NULL DEFAULT false;

CREATE INDEX usage_by_account ON usage (account_id, day) WHERE folded;

CREATE TABLE restrictions (
    kind text CHECK (kind IN ('model', 'lora')),
    name text,
    account_ids bigint[] NOT NULL,
    PRIMARY KEY (kind, name)
);
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
