"""Brings a database up to this release, and tells whether one is.

Every process asks that as it starts, so Alembic is imported only to migrate.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from psycopg.errors import DeadlockDetected, LockNotAvailable
from sqlalchemy.exc import OperationalError

from farm.server.db.database import Database, without_deadline
from farm.spec.errors import SetupError

if TYPE_CHECKING:
    from alembic.config import Config

SCRIPTS = Path(__file__).parents[1] / "migrations"
TRIES = 3
CONTENTION = (DeadlockDetected, LockNotAvailable)
"""What a farm that is running meanwhile can cause."""
MIGRATION_LOCK = "SELECT pg_advisory_xact_lock(hashtext('farm migrate'))"


def migrate(db: Database, revision: str = "head") -> None:
    """Apply the missing migrations in one transaction."""
    current = _current_revision(db)
    if current is not None and current not in _known_revisions():
        raise SetupError("A newer release of diffusion-farm has migrated this database. Upgrade this one.")
    for _ in range(TRIES):
        try:
            _upgrade(db, revision)
            return
        except OperationalError as error:
            if not isinstance(error.orig, CONTENTION):
                raise
    raise SetupError("Other sessions keep the tables locked. Nothing was changed; try again.")


def require_migrated(db: Database) -> None:
    """Refuse an older schema. A newer one passes, so that old processes can restart during a rolling upgrade."""
    current = _current_revision(db)
    older_revisions = _known_revisions()[1:]
    if current is None or current in older_revisions:
        raise SetupError("The database's tables are missing or out of date. Run `farm migrate`.")


def _upgrade(db: Database, revision: str) -> None:
    from alembic import command

    config = _config()
    with db.engine.connect() as connection:
        connection.execution_options(isolation_level="READ COMMITTED")
        with connection.begin(), without_deadline(connection):
            connection.exec_driver_sql(MIGRATION_LOCK)
            config.attributes["connection"] = connection
            command.upgrade(config, revision)


def _config() -> "Config":
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(SCRIPTS).replace("%", "%%"))
    return config


def _current_revision(db: Database) -> str | None:
    with db.begin() as tx:
        if not tx.one(bool, "SELECT to_regclass('alembic_version') IS NOT NULL"):
            return None
        return tx.first(str, "SELECT max(version_num) FROM alembic_version")


def _known_revisions() -> list[str]:
    """List this release's revisions, newest first. Each file's name begins with its revision."""
    files = (SCRIPTS / "versions").glob("[0-9]*.py")
    return sorted((file.name.partition("_")[0] for file in files), reverse=True)
