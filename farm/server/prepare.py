"""`farm migrate`: everything that a database needs before a farm can run on it. Running it again is harmless."""

from farm.server.accounts import keys
from farm.server.db import Database
from farm.server.db.migrate import MIGRATION_LOCK, migrate
from farm.server.fleet import grants
from farm.server.models import registry


def prepare_database(db: Database, admin_key: str | None) -> str | None:
    """Migrate, add the presets and renew invites' rights. Returns the admin key, if one had to be made."""
    migrate(db)
    with db.begin(long=True) as tx:
        tx.run(MIGRATION_LOCK)
        registry.add_presets(tx)
        grants.renew_roles(tx)
        return keys.ensure_admin(tx, admin_key)
