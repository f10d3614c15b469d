"""Whose turn it is on each worker, and when each timing was last seen."""

from alembic import op

revision = "0006"
down_revision = "0005"

CHANGES = """
ALTER TABLE workers ADD turn_account bigint, ADD turn_tier int, ADD turn_seconds float;
ALTER TABLE timings ADD observed_at timestamptz NOT NULL DEFAULT now();
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
