"""Lets another machine join as a worker, with a Postgres role, a Redis user and an S3 key that are its own."""

import secrets
import shlex
from dataclasses import dataclass
from datetime import datetime, timedelta
from urllib.parse import quote, urlencode, urlsplit

from sqlalchemy import delete, func, insert, select, update

from farm.server.accounts import keys
from farm.server.db import Database, Tx
from farm.server.db.database import INVITE_PREFIX
from farm.server.db.schema import invites
from farm.server.fleet import grants
from farm.server.services import Services
from farm.server.settings import NO_REDIS, Settings
from farm.spec.errors import NotFound
from farm.spec.fleet import Invite, IssuedInvite, NewInvite
from farm.spec.values import new_id, refused

SHARED_SETTINGS = ("s3_bucket", "s3_prefix", "s3_region", "lease_seconds")
ISSUING_TIME = timedelta(minutes=1)
"""An invite that is still marked revoked after this long is not being issued."""

LIVE = select(invites).where(~invites.c.revoked).order_by(invites.c.created_at)
LEFT_OVER = select(invites.c.id).where(invites.c.revoked, invites.c.created_at < func.now() - ISSUING_TIME)


@dataclass(frozen=True)
class InviteRow:
    id: str
    name: str
    redis_sha256: str
    garage_key: str | None
    created_at: datetime


def issue(services: Services, new: NewInvite) -> IssuedInvite:
    """Make an invite. It is recorded as revoked until it is whole, so the keeper clears up one that fails half way."""
    if bool(new.s3_access_key) != bool(new.s3_secret_key):
        raise refused("s3_secret_key", "Give both halves of the S3 key, or neither.")
    settings = services.settings
    postgres_password = secrets.token_hex(24)
    redis_password = secrets.token_hex(24)
    needs_garage_key = bool(settings.garage_admin_url) and not new.s3_access_key
    record = insert(invites).values(
        id=new_id(INVITE_PREFIX),
        name=new.name,
        redis_sha256=keys.digest(redis_password),
        garage_key=f"GK{secrets.token_hex(12)}" if needs_garage_key else None,
        revoked=True,
    )
    with services.db.begin() as tx:
        invite = tx.one(InviteRow, record.returning(invites))
        grants.add_role(tx, invite.id, postgres_password)

    s3_secret_key = new.s3_secret_key
    if invite.garage_key:
        s3_secret_key = grants.add_garage_key(settings, invite.id, invite.garage_key)
    redis_url = NO_REDIS
    if grants.add_redis_user(settings, invite.id, invite.redis_sha256):
        redis_url = _readdressed(settings.redis_url.get_secret_value(), new.host, f"{invite.id}:{redis_password}@")
    values = {name: getattr(settings, name) for name in SHARED_SETTINGS} | {
        "outbound_allow": ",".join(settings.outbound_allow),
        "database_url": _database_url(services.db, new.host, invite.id, postgres_password),
        "redis_url": redis_url,
        "s3_endpoint": _s3_endpoint(settings, new.host),
        "s3_access_key": invite.garage_key or new.s3_access_key,
        "s3_secret_key": s3_secret_key,
    }
    lines = [f"FARM_{name.upper()}={shlex.quote(str(value))}\n" for name, value in values.items() if value]

    with services.db.begin() as tx:
        tx.run(update(invites).where(invites.c.id == invite.id).values(revoked=False))
    return IssuedInvite(id=invite.id, name=invite.name, created_at=invite.created_at, env="".join(lines))


def listed(tx: Tx) -> list[Invite]:
    return tx.all(Invite, LIVE)


def revoke(services: Services, invite_id: str) -> None:
    """Take back an invite's rights, on Postgres first, since it alone gives out jobs.

    If a server is away this raises, and the keeper finishes later.
    """
    mark = update(invites).where(invites.c.id == invite_id).values(revoked=True).returning(invites)
    with services.db.begin() as tx:
        invite = tx.first(InviteRow, mark)
    if invite is None:
        raise NotFound("There is no such invite.")
    grants.drop_role(services.db, invite.id)
    if invite.garage_key:
        grants.drop_garage_key(services.settings, invite.garage_key)
    grants.drop_redis_user(services.settings, invite.id)
    with services.db.begin() as tx:
        tx.run(delete(invites).where(invites.c.id == invite.id))


def maintain(services: Services) -> None:
    """Finish revoking what was left half done, and give Redis back the users that it forgets when it restarts."""
    with services.db.read() as tx:
        left_over = tx.all(str, LEFT_OVER)
        digests = {invite.id: invite.redis_sha256 for invite in tx.all(InviteRow, LIVE)}
    for invite_id in left_over:
        revoke(services, invite_id)
    if digests:
        for name in grants.outdated_redis_users(services.settings, digests):
            grants.add_redis_user(services.settings, name, digests[name])


def _bracketed(host: str) -> str:
    """Spell a host for a URL, where an IPv6 address needs brackets."""
    return f"[{host}]" if ":" in host else host


def _readdressed(url: str, host: str | None, login: str = "") -> str:
    """Replace a URL's login, and its host if one is given."""
    parts = urlsplit(url)
    host = _bracketed(host or parts.hostname or "")
    port = f":{parts.port}" if parts.port else ""
    return parts._replace(netloc=f"{login}{host}{port}").geturl()


def _database_url(db: Database, host: str | None, role: str, password: str) -> str:
    """Make the role's URL. Of the API's own options only `sslmode` is passed on, since the others may be secrets."""
    with db.read() as tx:
        info = tx.connection_info
        is_unix_socket = info.host.startswith("/")
        host = _bracketed(host or ("localhost" if is_unix_socket else info.host))
        url = f"postgresql://{role}:{password}@{host}:{info.port}/{quote(info.dbname, safe='')}"
        sslmode = info.get_parameters().get("sslmode")
    return f"{url}?{urlencode({'sslmode': sslmode})}" if sslmode else url


def _s3_endpoint(settings: Settings, host: str | None) -> str | None:
    if settings.s3_public_endpoint and not host:
        return settings.s3_public_endpoint
    endpoint = settings.s3_public_endpoint or settings.s3_endpoint
    if not endpoint or endpoint.startswith("https:"):  # another host's name would fail the certificate's check
        return endpoint
    return _readdressed(endpoint, host)
