"""Listing one model's jobs without reading the account's whole history."""

from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.get_bind().exec_driver_sql("CREATE INDEX jobs_by_model ON jobs (account_id, model, seq)")
