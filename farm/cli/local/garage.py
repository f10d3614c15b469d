"""A one-node Garage as the S3 store: its configuration, and the set-up of its layout, key and bucket."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import boto3
import httpx2
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from farm.cli.local.children import Program
from farm.cli.local.folder import Folder
from farm.cli.local.identity import REGION, Identity

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

S3_ERRORS = (Boto3Error, BotoCoreError, ClientError)

# SQLite and the two fsync options are what keep objects whole through a power cut.
CONFIG = """\
metadata_dir = "meta"
data_dir = "data"
db_engine = "sqlite"
metadata_fsync = true
data_fsync = true
replication_factor = 1
compression_level = "none"
rpc_bind_addr = "127.0.0.1:{garage_rpc}"
rpc_public_addr = "127.0.0.1:{garage_rpc}"

[s3_api]
s3_region = "{region}"
api_bind_addr = "127.0.0.1:{s3}"

[admin]
api_bind_addr = "127.0.0.1:{garage_admin}"
metrics_require_token = true
"""


def program(programs: Path, folder: Folder, identity: Identity) -> Program:
    config = folder.write("garage.toml", CONFIG.format(region=REGION, **identity.ports))
    home = folder.path / "garage"
    home.mkdir(0o700, exist_ok=True)
    secrets = {"GARAGE_RPC_SECRET": identity.garage_rpc_secret, "GARAGE_ADMIN_TOKEN": identity.garage_admin_token}
    options = {"cwd": home, "env": {**secrets, "RUST_LOG": "warn"}}
    return Program("garage", [str(programs / "garage"), "-c", str(config), "server"], options=options)


def s3_client(identity: Identity) -> "S3Client":
    """A client for copying whole objects, with their content types, into and out of a backup."""
    config = Config(
        s3={"addressing_style": "path"},
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        proxies={},
        connect_timeout=5,
        read_timeout=60,
        retries={"mode": "standard", "total_max_attempts": 3},
    )
    session = boto3.Session(identity.s3_access_key, identity.s3_secret_key, region_name=REGION)
    return session.client("s3", endpoint_url=identity.s3_endpoint, config=config)


def provision(admin_url: str, token: str, bucket: str, access_key: str, secret_key: str) -> bool:
    """Do whichever steps are still to do. Returns False if Garage isn't ready for them yet."""
    headers = {"Authorization": f"Bearer {token}"}
    with httpx2.Client(base_url=f"{admin_url}/v2/", headers=headers, trust_env=False, timeout=5) as admin:
        try:
            _ensure_layout(admin)
            _ensure_key(admin, access_key, secret_key)
            grant = {
                "bucketId": _ensure_bucket(admin, bucket),
                "accessKeyId": access_key,
                "permissions": {"read": True, "write": True, "owner": True},
            }
            _call(admin, "AllowBucketKey", grant)
        except httpx2.HTTPError:
            return False
    return True


def _call(admin: httpx2.Client, endpoint: str, body: dict[str, Any] | None = None) -> Any:
    return admin.request("POST" if body else "GET", endpoint, json=body).raise_for_status().json()


def _ensure_layout(admin: httpx2.Client) -> None:
    status = _call(admin, "GetClusterStatus")
    if status["layoutVersion"] == 0:
        role = {"id": status["nodes"][0]["id"], "zone": "local", "capacity": 10**12, "tags": []}
        _call(admin, "UpdateClusterLayout", {"roles": [role]})
        _call(admin, "ApplyClusterLayout", {"version": 1})


def _ensure_key(admin: httpx2.Client, access_key: str, secret_key: str) -> None:
    if not any(key["id"] == access_key for key in _call(admin, "ListKeys")):
        _call(admin, "ImportKey", {"name": "farm", "accessKeyId": access_key, "secretAccessKey": secret_key})


def _ensure_bucket(admin: httpx2.Client, name: str) -> str:
    """Returns its id."""
    for bucket in _call(admin, "ListBuckets"):
        if name in bucket["globalAliases"]:
            return str(bucket["id"])
    return str(_call(admin, "CreateBucket", {"globalAlias": name})["id"])
