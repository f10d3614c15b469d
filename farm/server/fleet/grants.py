"""What an invited worker may do on each server. It sees jobs and their files; it can't reach keys or change models."""

import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import httpx2
import psycopg
import redis
from sqlalchemy import func, select

from farm.server.bus.app import CONTROL_EXCHANGE, EVENT_EXCHANGE, REDIS_SECONDS
from farm.server.db import Database, Tx
from farm.server.db.schema import invites
from farm.server.settings import NO_REDIS, Settings
from farm.spec.errors import Conflict, Unavailable

RIGHTS = {
    "SELECT": "alembic_version, loras, models, restrictions, commands",
    "SELECT (id, max_running, max_priority)": "accounts",
    "UPDATE (card)": "models",
    "UPDATE (role)": "artifacts",
    "UPDATE (finished_at, error, file_id)": "commands",
    "SELECT, UPDATE": "jobs",
    "SELECT, INSERT": "tallies",
    "INSERT": "usage, delivery_parts, endings",
    "SELECT, INSERT, UPDATE": "attempts, files, objects, timings, workers",
    "SELECT, INSERT, UPDATE, DELETE": "parts, verdicts",
    "SELECT, UPDATE, DELETE": "waits",
    "SELECT, INSERT, DELETE": "artifacts",
    "SELECT (job_id, type, sending_until), INSERT, DELETE": "deliveries",
}
"""By right, the tables on which an invited worker has it."""
INVITES_WITH_ROLES = select(invites.c.id).where(~invites.c.revoked, func.to_regrole(invites.c.id).is_not(None))
REPLY_KEYS = f"%W~*.reply.{CONTROL_EXCHANGE}.pidbox"
"""The Redis rule that lets it write its answers to `celery status` and `inspect`, and read nobody else's."""


def add_role(tx: Tx, role: str, password: str) -> None:
    try:
        tx.run(f"CREATE ROLE {role} LOGIN PASSWORD '{tx.hash_password(role, password)}'")
    except psycopg.errors.InsufficientPrivilege:
        raise Conflict("The farm's Postgres user can't make roles. Give it CREATEROLE.") from None
    tx.run(f"GRANT {role} TO CURRENT_USER")  # for the right to end its sessions
    _grant(tx, role)


def renew_roles(tx: Tx) -> None:
    """Grant the rights that a migration has added. Roles that a restore to another server has lost are left out."""
    for role in tx.all(str, INVITES_WITH_ROLES):
        _grant(tx, role)


def _grant(tx: Tx, role: str) -> None:
    # In a statement's text, a percent sign would begin a parameter.
    database = tx.one(str, "SELECT quote_ident(current_database())").replace("%", "%%")
    schema = tx.one(str, "SELECT quote_ident(current_schema())").replace("%", "%%")
    tx.run(f"GRANT CONNECT ON DATABASE {database} TO {role}")
    tx.run(f"GRANT USAGE ON SCHEMA {schema} TO {role}")
    for rights, tables in RIGHTS.items():
        tx.run(f"GRANT {rights} ON {tables} TO {role}")


def drop_role(db: Database, role: str) -> None:
    with suppress(psycopg.errors.UndefinedObject), db.read() as tx:  # each statement must commit before the next
        tx.run(f"ALTER ROLE {role} NOLOGIN")
        tx.run("SELECT pg_terminate_backend(pid, 2000) FROM pg_stat_activity WHERE usename = %(role)s", role=role)
        tx.run(f"DROP OWNED BY {role}")
        tx.run(f"DROP ROLE {role}")


def add_redis_user(settings: Settings, name: str, sha256: str) -> bool:
    """Make the user, or bring its rules up to date. Returns whether Redis would."""
    return bool(_acl(settings, "SETUSER", name, "reset", "on", f"#{sha256}", *_redis_rules(settings)))


def outdated_redis_users(settings: Settings, names: Collection[str]) -> set[str]:
    """Find the users that Redis has forgotten, or that an older release made with no right to answer Celery's tools."""
    descriptions = _acl(settings, "LIST")  # each reads "user NAME RULE RULE ..."
    if descriptions is None:
        return set()
    current = {description.split()[1] for description in descriptions if REPLY_KEYS in description}
    return set(names) - current


def drop_redis_user(settings: Settings, name: str) -> None:
    _acl(settings, "DELUSER", name)


def _redis_rules(settings: Settings) -> list[str]:
    """An invited worker reaches no other Celery app's messages. It hears the farm's broadcasts, and can't send them."""
    number = urlsplit(settings.redis_url.get_secret_value()).path.strip("/") or 0
    keys = ["~farm*", "~_kombu.binding*.farm.*", "~_kombu.binding_deadlines", REPLY_KEYS]
    broadcasts = f"&/{number}.{CONTROL_EXCHANGE}.pidbox"
    allowed = ["+time", "+@read", "+@write", "+@transaction", "+@connection", "+@scripting", "+@pubsub"]
    refused = ["-@dangerous", "-publish", "-spublish"]
    publish_events = f"(+publish &/{number}.{EVENT_EXCHANGE}/*)"
    return [*keys, broadcasts, *allowed, *refused, publish_events]


def _acl(settings: Settings, *words: str) -> Any:
    """Send an ACL command. The reply is None if there is no Redis, or if it refuses, as a managed service may."""
    url = settings.redis_url.get_secret_value()
    if url == NO_REDIS:
        return None
    deadlines = {"socket_timeout": REDIS_SECONDS, "socket_connect_timeout": REDIS_SECONDS}
    try:
        with redis.Redis.from_url(url, decode_responses=True, **deadlines) as client:
            return client.execute_command("ACL", *words)
    except redis.ResponseError:
        return None
    except redis.RedisError:
        raise Unavailable("Redis is unavailable. Try again shortly.") from None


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
    """Make a key that reads and writes the farm's bucket, and return its secret."""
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
        reply = admin.post("DeleteKey", params={"id": access_key})
        if reply.status_code != httpx2.codes.NOT_FOUND:
            reply.raise_for_status()
