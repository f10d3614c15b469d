"""Lets another machine join as a worker, with a Postgres role, a Redis user and an S3 key that are its own."""

import secrets
import shlex
from urllib.parse import quote, urlencode, urlsplit

from farm.server.accounts import keys
from farm.server.db import Tx
from farm.server.fleet import grants
from farm.server.services import Services
from farm.server.settings import NO_REDIS, Settings
from farm.spec.errors import NotFound
from farm.spec.fleet import Invite, IssuedInvite, NewInvite
from farm.spec.values import new_id, refused

SHARED = ("s3_bucket", "s3_prefix", "s3_region", "lease_seconds")


def issue(services: Services, new: NewInvite) -> IssuedInvite:
    """It is recorded as revoked until it is whole, so the keeper clears up one that fails half way."""
    settings, invite_id = services.settings, new_id("farm_invite")
    if bool(new.s3_access_key) != bool(new.s3_secret_key):
        raise refused("s3_secret_key", "Give both halves of the S3 key, or neither.")
    passwords = secrets.token_hex(24), secrets.token_hex(24)
    digest = keys.digest(passwords[1])
    garage_key = f"GK{secrets.token_hex(12)}" if settings.garage_admin_url and not new.s3_access_key else None
    with services.db.begin() as tx:
        grants.add_role(tx, invite_id, passwords[0])
        row = tx.one(
            """INSERT INTO invites (id, name, redis_sha256, garage_key, revoked)
               VALUES (%(id)s, %(name)s, %(digest)s, %(key)s, true) RETURNING *""",
            id=invite_id,
            name=new.name,
            digest=digest,
            key=garage_key,
        )
    s3_key = (new.s3_access_key, new.s3_secret_key)
    if garage_key:
        s3_key = garage_key, grants.add_garage_key(settings, invite_id, garage_key)
    with_redis = grants.add_redis_user(settings, invite_id, digest)
    with services.db.begin() as tx:
        tx.run("UPDATE invites SET revoked = false WHERE id = %(id)s", id=invite_id)
    values = {name: getattr(settings, name) for name in SHARED} | {
        "outbound_allow": ",".join(settings.outbound_allow),
        "database_url": _database_url(services, new.host, invite_id, passwords[0]),
        "redis_url": _moved(settings.redis_url.get_secret_value(), new.host, f"{invite_id}:{passwords[1]}@")
        if with_redis
        else NO_REDIS,
        "s3_endpoint": _s3_endpoint(settings, new.host),
        "s3_access_key": s3_key[0],
        "s3_secret_key": s3_key[1],
    }
    lines = [f"FARM_{name.upper()}={shlex.quote(str(value))}\n" for name, value in values.items() if value]
    return IssuedInvite(**row, env="".join(lines))


def listed(tx: Tx) -> list[Invite]:
    return [Invite(**row) for row in tx.all("SELECT * FROM invites WHERE NOT revoked ORDER BY created_at")]


def revoke(services: Services, invite_id: str) -> None:
    """If a server is away, this raises, and the keeper finishes later. Postgres goes first: it alone gives out jobs."""
    with services.db.begin() as tx:
        if not (row := tx.first("UPDATE invites SET revoked = true WHERE id = %(id)s RETURNING *", id=invite_id)):
            raise NotFound("There is no such invite.")
    grants.drop_role(services.db, row["id"])
    if row["garage_key"]:
        grants.drop_garage_key(services.settings, row["garage_key"])
    grants.drop_redis_user(services.settings, row["id"])
    with services.db.begin() as tx:
        tx.run("DELETE FROM invites WHERE id = %(id)s", id=invite_id)


def maintain(services: Services) -> None:
    """Redis forgets its users when it restarts."""
    with services.db.read() as tx:
        rows = tx.all("SELECT *, created_at < now() - interval '1 min' AS settled FROM invites")
    for row in rows:
        if row["revoked"] and row["settled"]:
            revoke(services, row["id"])
    if live := {row["id"]: row["redis_sha256"] for row in rows if not row["revoked"]}:
        for name in grants.missing_redis_users(services.settings, live):
            grants.add_redis_user(services.settings, name, live[name])


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _moved(url: str, host: str | None, login: str = "") -> str:
    parts = urlsplit(url)
    port = f":{parts.port}" if parts.port else ""
    return parts._replace(netloc=f"{login}{_bracketed(host or parts.hostname or '')}{port}").geturl()


def _database_url(services: Services, host: str | None, role: str, password: str) -> str:
    """Of the API's own settings, only the demand for TLS is passed on: the others may be its secrets."""
    with services.db.connect() as connection:
        info = connection.info
        address = f"{_bracketed(host or ('localhost' if info.host.startswith('/') else info.host))}:{info.port}"
        tls = urlencode({name: value for name, value in info.get_parameters().items() if name == "sslmode"})
        return f"postgresql://{role}:{password}@{address}/{quote(info.dbname, safe='')}?{tls}".rstrip("?")


def _s3_endpoint(settings: Settings, host: str | None) -> str | None:
    public = settings.s3_public_endpoint
    if public and (public.startswith("https:") or not host):
        return public
    endpoint = public or settings.s3_endpoint
    # Another host's name would fail a certificate's check.
    return endpoint and (endpoint if endpoint.startswith("https:") else _moved(endpoint, host))
