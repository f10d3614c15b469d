"""A worker says which job of another worker it is helping with."""

from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.get_bind().exec_driver_sql("ALTER TABLE workers ADD helping text")
