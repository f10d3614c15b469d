"""A local farm's secrets and ports. They are made once and kept, so that workers which joined stay joined."""

import secrets
import socket
from collections.abc import Collection

from pydantic import Field

from farm.cli.local.folder import Folder
from farm.server.accounts.keys import new_secret
from farm.spec.errors import SetupError
from farm.spec.values import Value

FILE, FORMAT = "farm.json", 1
BUCKET, REGION = "farm", "garage"
SERVERS = ("postgres", "valkey", "s3", "garage_rpc", "garage_admin")


def _secret() -> str:
    return secrets.token_hex(32)


class Identity(Value):
    format: int = FORMAT
    ports: dict[str, int] = {}
    admin_key: str = Field(default_factory=new_secret)
    postgres_password: str = Field(default_factory=_secret)
    valkey_password: str = Field(default_factory=_secret)
    garage_rpc_secret: str = Field(default_factory=_secret)
    garage_admin_token: str = Field(default_factory=_secret)
    s3_access_key: str = Field(default_factory=lambda: f"GK{secrets.token_hex(12)}")
    s3_secret_key: str = Field(default_factory=_secret)

    def save(self, folder: Folder) -> None:
        folder.write(FILE, self.model_dump_json(indent=2))

    def settings(self) -> dict[str, str]:
        return {
            "FARM_DATABASE_URL": f"postgresql://farm:{self.postgres_password}@127.0.0.1:{self.ports['postgres']}/postgres",
            "FARM_REDIS_URL": f"redis://:{self.valkey_password}@127.0.0.1:{self.ports['valkey']}/0",
            "FARM_S3_ENDPOINT": f"http://127.0.0.1:{self.ports['s3']}",
            "FARM_S3_REGION": REGION,
            "FARM_S3_BUCKET": BUCKET,
            "FARM_S3_ACCESS_KEY": self.s3_access_key,
            "FARM_S3_SECRET_KEY": self.s3_secret_key,
            "FARM_GARAGE_ADMIN_URL": f"http://127.0.0.1:{self.ports['garage_admin']}",
            "FARM_GARAGE_ADMIN_TOKEN": self.garage_admin_token,
        }


def load(folder: Folder) -> Identity:
    """A server whose port another program has taken gets a new one."""
    path = folder.path / FILE
    identity = Identity.model_validate_json(path.read_bytes()) if path.exists() else Identity()
    if identity.format > FORMAT:
        raise SetupError(f"A newer release of diffusion-farm made {folder.path}. Upgrade this one.")
    ports = {name: port for name, port in identity.ports.items() if is_free(port)}
    for name in SERVERS:
        ports[name] = ports.get(name) or free_port(ports.values())
    identity = identity.model_copy(update={"ports": ports})
    identity.save(folder)
    return identity


def is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def free_port(taken: Collection[int] = ()) -> int:
    """From below the range that the kernel hands to outgoing connections, where it could be taken at any time."""
    while (port := 20_000 + secrets.randbelow(12_000)) in taken or not is_free(port):
        continue
    return port
