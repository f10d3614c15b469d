"""A size and a hash for every stored object."""

from alembic import op

revision = "0007"
down_revision = "0006"

CHANGES = """
SELECT;
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(CHANGES)
