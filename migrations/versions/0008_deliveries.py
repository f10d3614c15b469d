"""Webhook deliveries, by receiver."""

from alembic import op

revision = "0008"
down_revision = "0007"

CHANGES = """
SELECT;
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
