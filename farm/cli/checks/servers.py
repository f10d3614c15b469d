"""Tries Postgres, Redis and the bucket with this shell's settings. Importing it takes the server's packages."""

from collections.abc import Iterator
from contextlib import closing

import psycopg
import redis
import structlog
from kombu.exceptions import KombuError

from farm.cli.checks.finding import Finding, KnownModels
from farm.server.bus import Bus, cluster
from farm.server.db import Database
from farm.server.db.migrate import require_migrated
from farm.server.models import registry
from farm.server.settings import NO_REDIS, Settings, load
from farm.server.storage.bucket import Bucket
from farm.spec.card import NewModel
from farm.spec.errors import FarmError, SetupError


def check(known: KnownModels) -> Iterator[Finding]:
    # The server's modules log an outage, by default to standard output. The findings say the same.
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    try:
        settings = load(Settings)
    except SetupError as error:
        yield Finding.failed("Settings", "They are incomplete or wrong.", error.message)
        return
    yield _database(settings, known)
    yield _redis(settings)
    yield _bucket(settings)


def _database(settings: Settings, known: KnownModels) -> Finding:
    try:
        with closing(Database(settings.database_url.get_secret_value())) as db:
            with db.connect() as connection:  # The pool would hide the cause of a failure.
                version = connection.info.server_version // 10_000
            require_migrated(db)
            with db.begin() as tx:
                entries = registry.configs(tx)
    except psycopg.Error as error:
        cause = str(error).partition("\n")[0]
        return Finding.failed("Database", cause, "Start Postgres, or correct FARM_DATABASE_URL.")
    except FarmError as error:
        return Finding.failed("Database", "It can't be used.", error.message)
    for entry in entries:
        known.registry[entry.name] = NewModel(name=entry.name, source=entry.source, options=entry.options)
    return Finding.passed("Database", f"PostgreSQL {version} answers, and its tables are up to date.")


def _redis(settings: Settings) -> Finding:
    if settings.redis_url.get_secret_value() == NO_REDIS:
        return Finding.skipped("Redis", "It is off, so jobs start up to a second later.")
    if cluster.is_cluster(settings.redis_url.get_secret_value()):
        return Finding.failed("Redis", "It is in cluster mode, which Celery can't use.", cluster.REMEDY)
    try:
        with Bus(settings).app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    except (KombuError, redis.RedisError, OSError, KeyError, ValueError) as error:
        remedy = "Start Redis, or correct FARM_REDIS_URL. Until then, jobs start up to a second later."
        # Another library's message might repeat the URL, with its password.
        cause = str(error) if isinstance(error, KombuError) else type(error).__name__
        return Finding.failed("Redis", cause, remedy)
    return Finding.passed("Redis", "It answers.")


def _bucket(settings: Settings) -> Finding:
    try:
        Bucket(settings).check()
    except SetupError as error:
        return Finding.failed("Bucket", f"'{settings.s3_bucket}' can't be used.", error.message)
    except (FarmError, ValueError) as error:
        return Finding.failed("Bucket", str(error), "Start the object store, or correct FARM_S3_ENDPOINT.")
    return Finding.passed("Bucket", f"'{settings.s3_bucket}' exists, and takes the key.")
