"""Dashboard sign-in."""

from alembic import op

revision = "0002"
down_revision = "0001"

TABLES = """
-- Tokens that stand for a key: a link's until it is used, and a browser's cookie.
CREATE TABLE sessions (
    sha256 text PRIMARY KEY,
    kind text NOT NULL CHECK (kind IN ('link', 'cookie')),
    key_id text NOT NULL REFERENCES keys ON DELETE CASCADE,
    expires_at timestamptz NOT NULL
);
CREATE INDEX sessions_expiry ON sessions (expires_at);
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(TABLES)
