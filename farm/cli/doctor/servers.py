"""Tries Postgres, Redis and the bucket with this shell's settings. Importing it takes the server's packages."""

from collections.abc import Iterator

import psycopg
import redis
from kombu.exceptions import KombuError

from farm.cli.doctor.finding import Finding, Seen
from farm.server.bus import Bus
from farm.server.db import Database
from farm.server.db.migrate import require_migrated
from farm.server.models import registry
from farm.server.settings import NO_REDIS, Settings, load
from farm.server.storage.bucket import Bucket
from farm.spec.card import NewModel
from farm.spec.errors import FarmError, SetupError


def check(seen: Seen) -> Iterator[Finding]:
    try:
        settings = load(Settings)
    except SetupError as error:
        yield Finding("Settings", False, "They are incomplete or wrong.", error.message)
        return
    yield _database(settings, seen)
    yield _redis(settings)
    yield _bucket(settings)


def _database(settings: Settings, seen: Seen) -> Finding:
    try:
        db = Database(settings.database_url.get_secret_value())
        with db.connect() as connection:  # the pool would hide the cause
            version = connection.info.server_version // 10_000
        require_migrated(db)
        with db.begin() as tx:
            entries = registry.entries(tx)
        db.engine.dispose()
    except psycopg.Error as error:
        return Finding(
            "Database", False, str(error).partition("\n")[0], "Start Postgres, or correct FARM_DATABASE_URL."
        )
    except FarmError as error:
        return Finding("Database", False, "It can't be used.", error.message)
    seen.registry = {e.name: NewModel(name=e.name, source=e.source, options=e.options) for e in entries}
    return Finding("Database", True, f"PostgreSQL {version} answers, and its tables are up to date.")


def _redis(settings: Settings) -> Finding:
    if settings.redis_url.get_secret_value() == NO_REDIS:
        return Finding("Redis", None, "It is off, so jobs start up to a second later.")
    try:
        with Bus(settings).app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    except (KombuError, redis.RedisError, OSError, KeyError, ValueError) as error:
        remedy = "Start Redis, or correct FARM_REDIS_URL. Until then, jobs start up to a second later."
        return Finding("Redis", False, str(error) if isinstance(error, KombuError) else type(error).__name__, remedy)
    return Finding("Redis", True, "It answers.")


def _bucket(settings: Settings) -> Finding:
    try:
        Bucket(settings).check()
    except SetupError as error:
        return Finding("Bucket", False, f"'{settings.s3_bucket}' can't be used.", error.message)
    except (FarmError, ValueError) as error:
        return Finding("Bucket", False, str(error), "Start the object store, or correct FARM_S3_ENDPOINT.")
    return Finding("Bucket", True, f"'{settings.s3_bucket}' exists, and takes the key.")
