"""A one-node Garage as the S3 store: its configuration, and the set-up of its layout, key and bucket."""

from pathlib import Path
from typing import Any

import httpx2

from farm.cli.local.children import Program
from farm.cli.local.folder import Folder
from farm.cli.local.identity import REGION, Identity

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
    (home := folder.path / "garage").mkdir(0o700, exist_ok=True)
    secrets = {"GARAGE_RPC_SECRET": identity.garage_rpc_secret, "GARAGE_ADMIN_TOKEN": identity.garage_admin_token}
    options = {"cwd": home, "env": {**secrets, "RUST_LOG": "warn"}}
    return Program("garage", [str(programs / "garage"), "-c", str(config), "server"], options=options)


def provision(admin_url: str, token: str, bucket: str, access_key: str, secret_key: str) -> bool:
    """Do whichever steps are still to do. Returns False if Garage isn't ready for them yet."""
    headers = {"Authorization": f"Bearer {token}"}
    with httpx2.Client(base_url=f"{admin_url}/v2/", headers=headers, trust_env=False) as admin:

        def call(endpoint: str, body: dict[str, Any] | None = None) -> Any:
            return admin.request("POST" if body else "GET", endpoint, json=body).raise_for_status().json()

        try:
            status = call("GetClusterStatus")
            if status["layoutVersion"] == 0:
                role = {"id": status["nodes"][0]["id"], "zone": "local", "capacity": 10**12, "tags": []}
                call("UpdateClusterLayout", {"roles": [role]})
                call("ApplyClusterLayout", {"version": 1})
            if not any(key["id"] == access_key for key in call("ListKeys")):
                call("ImportKey", {"name": "farm", "accessKeyId": access_key, "secretAccessKey": secret_key})
            found = [entry for entry in call("ListBuckets") if bucket in entry["globalAliases"]]
            entry = found[0] if found else call("CreateBucket", {"globalAlias": bucket})
            rights = {"read": True, "write": True, "owner": True}
            call("AllowBucketKey", {"bucketId": entry["id"], "accessKeyId": access_key, "permissions": rights})
        except httpx2.HTTPError:
            return False
    return True
