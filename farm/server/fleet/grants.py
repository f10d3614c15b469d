"""What an invited worker may do on each server. It sees jobs and their files; it can't reach keys or change models."""

import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2
import psycopg
import redis

from farm.server.db import Database, Tx
from farm.server.settings import NO_REDIS, Settings
from farm.spec.errors import Conflict, Unavailable

RIGHTS = {
    "SELECT": "alembic_version, loras, models, commands",
    "SELECT (id, max_running, max_priority)": "accounts",
    "UPDATE (card)": "models",
    "UPDATE (finished_at, error, file_id)": "commands",
    "SELECT, UPDATE": "jobs",
    "SELECT, INSERT": "tallies",
    "INSERT": "usage",
    "SELECT, INSERT, UPDATE": "attempts, files, objects, timings, workers",
    "SELECT, UPDATE, DELETE": "waits",
    "SELECT, INSERT, DELETE": "artifacts",
    "SELECT (job_id, type, sending_until), INSERT, DELETE": "deliveries",
}
REDIS_RULES = """~farm* ~_kombu.binding*.farm.* ~_kombu.binding_deadlines &/{db}.farm.pidbox
+time +@read +@write +@transaction +@connection +@scripting +@pubsub -@dangerous -publish -spublish"""
"""It reaches no other Celery app's messages. It hears the farm's broadcasts, and can't send them."""


def add_role(tx: Tx, role: str, password: str) -> None:
    try:
        tx.run(f"CREATE ROLE {role} LOGIN PASSWORD '{tx.hash_password(role, password)}'")
    except psycopg.errors.InsufficientPrivilege:
        raise Conflict("The farm's Postgres user can't make roles. Give it CREATEROLE.") from None
    tx.run(f"GRANT {role} TO CURRENT_USER")  # for the right to end its sessions
    _grant(tx, role)


def renew_roles(tx: Tx) -> None:
    """After a migration, for its new tables. A database restored on another server has lost its roles."""
    for row in tx.all("SELECT id FROM invites JOIN pg_roles ON rolname = id WHERE NOT revoked"):
        _grant(tx, row["id"])


def _grant(tx: Tx, role: str) -> None:
    place = tx.one("SELECT quote_ident(current_database()) AS base, quote_ident(current_schema()) AS schema")
    tx.run(f"GRANT CONNECT ON DATABASE {place['base'].replace('%', '%%')} TO {role}")
    tx.run(f"GRANT USAGE ON SCHEMA {place['schema'].replace('%', '%%')} TO {role}")
    for rights, tables in RIGHTS.items():
        tx.run(f"GRANT {rights} ON {tables} TO {role}")


def drop_role(db: Database, role: str) -> None:
    with suppress(psycopg.errors.UndefinedObject), db.read() as tx:  # each statement must commit before the next
        tx.run(f"ALTER ROLE {role} NOLOGIN")
        tx.run("SELECT pg_terminate_backend(pid, 2000) FROM pg_stat_activity WHERE usename = %(role)s", role=role)
        tx.run(f"DROP OWNED BY {role}")
        tx.run(f"DROP ROLE {role}")


def _acl(settings: Settings, *words: str) -> Any:
    """The reply. None if there is no Redis, or if it refuses: a managed service may not let its clients make users."""
    if (url := settings.redis_url.get_secret_value()) == NO_REDIS:
        return None
    try:
        with redis.Redis.from_url(url, socket_timeout=3, decode_responses=True) as client:
            return client.execute_command("ACL", *words)
    except redis.ResponseError:
        return None
    except redis.RedisError:
        raise Unavailable("Redis is unavailable. Try again shortly.") from None


def add_redis_user(settings: Settings, name: str, sha256: str) -> bool:
    """Returns whether Redis would."""
    rules = REDIS_RULES.format(db=urlsplit(settings.redis_url.get_secret_value()).path.strip("/") or 0)
    return bool(_acl(settings, "SETUSER", name, "reset", "on", f"#{sha256}", *rules.split()))


def missing_redis_users(settings: Settings, names: Collection[str]) -> set[str]:
    return set(names) - set(_acl(settings, "USERS") or names)


def drop_redis_user(settings: Settings, name: str) -> None:
    _acl(settings, "DELUSER", name)


@contextmanager
def _garage(settings: Settings) -> Iterator[httpx2.Client]:
    if not (settings.garage_admin_url and settings.garage_admin_token):
        raise Conflict("Set FARM_GARAGE_ADMIN_URL and FARM_GARAGE_ADMIN_TOKEN for the API and the keeper.")
    headers = {"Authorization": f"Bearer {settings.garage_admin_token.get_secret_value()}"}
    try:
        with httpx2.Client(base_url=f"{settings.garage_admin_url}/v2/", headers=headers, trust_env=False) as admin:
            yield admin
    except httpx2.HTTPError:
        raise Unavailable("Garage's admin API failed. Check that it is up, and FARM_GARAGE_ADMIN_TOKEN.") from None


def add_garage_key(settings: Settings, name: str, access_key: str) -> str:
    """Returns its secret."""
    secret = secrets.token_hex(32)
    with _garage(settings) as admin:
        bucket = admin.get("GetBucketInfo", params={"globalAlias": settings.s3_bucket}).raise_for_status().json()
        key = {"name": name, "accessKeyId": access_key, "secretAccessKey": secret}
        admin.post("ImportKey", json=key).raise_for_status()
        rights = {"bucketId": bucket["id"], "accessKeyId": access_key, "permissions": {"read": True, "write": True}}
        admin.post("AllowBucketKey", json=rights).raise_for_status()
    return secret


def drop_garage_key(settings: Settings, access_key: str) -> None:
    with _garage(settings) as admin:
        if (reply := admin.post("DeleteKey", params={"id": access_key})).status_code != httpx2.codes.NOT_FOUND:
            reply.raise_for_status()
