"""Fair turns, and why a job waits."""

from alembic import op

revision = "0006"
down_revision = "0005"

CHANGES = """
SELECT;
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
