"""`farm migrate`: everything that a database needs before a farm can run on it. Running it again is harmless."""

from farm.server.accounts import keys
from farm.server.db import Database
from farm.server.db.migrate import migrate
from farm.server.fleet import grants
from farm.server.models import registry


def prepare_database(db: Database, admin_key: str | None) -> str | None:
    """Returns the admin key, if one had to be made."""
    migrate(db)
    with db.begin() as tx:
        tx.run("SELECT pg_advisory_xact_lock(hashtext('farm migrate'))")
        registry.add_presets(tx)
        grants.renew_roles(tx)
        return keys.ensure_admin(tx, admin_key)
