"""Postgres, the only truth. `schema` has the tables, `Database` opens transactions, and a `Tx` runs statements."""

from farm.server.db.database import Database, InviteRevoked
from farm.server.db.tx import ByIndex, Row, Tx, as_json, planned_once

__all__ = ["ByIndex", "Database", "InviteRevoked", "Row", "Tx", "as_json", "planned_once"]
