"""What an invite may do on each server, and how it ends."""

import psycopg
import pytest
import redis

from farm.server.db import Database, InviteRevoked
from farm.server.fleet import invites
from farm.server.services import Services
from farm.server.settings import Settings
from farm.server.storage.bucket import Bucket
from farm.spec.errors import NotFound, SetupError, Unavailable
from tests.support.harness import parse_env
from tests.support.relay import Relay

FORBIDDEN_STATEMENTS = [
    "SELECT * FROM keys",
    "UPDATE keys SET admin = true",
    "SELECT * FROM sessions",
    "SELECT webhook_secret FROM accounts",
    "SELECT link_secret FROM accounts",
    "UPDATE accounts SET max_running = 1",
    "UPDATE models SET source = 'someone/else'",
    "UPDATE commands SET action = 'sleep'",
    "DELETE FROM jobs",
    "DELETE FROM loras",
    "SELECT * FROM invites",
    "CREATE ROLE another",
]
FORBIDDEN_COMMANDS = [
    "FLUSHDB",
    "ACL USERS",
    "CONFIG GET *",
    "PUBLISH /{number}.farm.pidbox {{}}",
    "RPOP an-operators.reply.farm.pidbox",
    # Other apps' keys
    "GET my-farm-key",
    "HGETALL unacked",
    "SMEMBERS _kombu.binding.celery",
]


@pytest.fixture
def invite(api_only):
    issued = api_only.client.request("POST", "/v1/invites", json={"name": "studio"})
    yield issued
    api_only.http.delete(f"/v1/invites/{issued['id']}")


@pytest.fixture
def env(invite):
    return parse_env(invite["env"])


def test_an_invite_holds_none_of_the_farms_secrets_and_the_farm_keeps_none_of_its(api_only, invite, env):
    own = api_only.servers.identity
    for secret in (api_only.key, own.postgres_password, own.valkey_password, own.s3_secret_key, own.garage_admin_token):
        assert secret not in invite["env"]
    password = psycopg.conninfo.conninfo_to_dict(env["FARM_DATABASE_URL"])["password"]
    assert password not in str(api_only.sql("SELECT * FROM invites"))


def test_an_invite_cant_administer_the_farm(env):
    with psycopg.connect(env["FARM_DATABASE_URL"], autocommit=True) as postgres:
        for statement in FORBIDDEN_STATEMENTS:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                postgres.execute(statement)
    number = env["FARM_REDIS_URL"].rpartition("/")[2]
    with redis.from_url(env["FARM_REDIS_URL"]) as server:
        for command in FORBIDDEN_COMMANDS:
            with pytest.raises(redis.exceptions.NoPermissionError):
                server.execute_command(*command.format(number=number).split())


def test_revoking_ends_its_rights_and_its_open_connections_on_every_server(api_only, invite, env):
    bucket = Bucket(Settings(**{name.removeprefix("FARM_").lower(): value for name, value in env.items()}))
    bucket.check()
    assert [listed["id"] for listed in api_only.client.request("GET", "/v1/invites")["data"]] == [invite["id"]]
    with (
        psycopg.connect(env["FARM_DATABASE_URL"], autocommit=True) as postgres,
        redis.from_url(env["FARM_REDIS_URL"]) as server,
    ):
        server.ping()
        api_only.client.request("DELETE", f"/v1/invites/{invite['id']}")
        with pytest.raises(psycopg.OperationalError):
            postgres.execute("SELECT 1")
        with pytest.raises(redis.RedisError):
            server.ping()
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(env["FARM_DATABASE_URL"])
    with pytest.raises(SetupError):
        bucket.check()
    with pytest.raises(NotFound):
        api_only.client.request("DELETE", f"/v1/invites/{invite['id']}")


def test_a_revoked_invite_is_told_from_an_outage(api_only, invite, env):
    with Relay(env["FARM_DATABASE_URL"]) as relay:
        db = Database(relay.url)
        relay.refuse()
        with pytest.raises(Unavailable), db.begin():
            pass
        db.check_invite()

        relay.recover()
        api_only.client.request("DELETE", f"/v1/invites/{invite['id']}")
        with pytest.raises(Unavailable), db.begin():
            pass
        with pytest.raises(InviteRevoked, match=invite["id"]):
            db.check_invite()


def test_a_role_does_not_start_with_a_revoked_invite(api_only, invite, env):
    api_only.client.request("DELETE", f"/v1/invites/{invite['id']}")
    with pytest.raises(InviteRevoked):
        Services.connect(api_only.settings_with(**env)).check()


@pytest.mark.parametrize("loss", [["DELUSER"], ["SETUSER", "resetkeys"]], ids=["redis restarted", "older rules"])
def test_the_keeper_restores_its_redis_user(api_only, invite, loss):
    command, *rules = loss
    with redis.from_url(api_only.env["FARM_REDIS_URL"]) as server:
        whole = server.acl_getuser(invite["id"])
        server.execute_command("ACL", command, invite["id"], *rules)
        assert server.acl_getuser(invite["id"]) != whole
        invites.maintain(Services.connect(api_only.settings))
        assert server.acl_getuser(invite["id"]) == whole
