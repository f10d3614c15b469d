"""A local farm's secrets and ports. They are made once and kept, so that workers which joined stay joined."""

import secrets
import socket
from collections.abc import Collection

from pydantic import Field

from farm.cli.local.folder import Folder
from farm.server.accounts.keys import new_secret
from farm.spec.errors import SetupError
from farm.spec.values import Value

IDENTITY_FILE = "farm.json"
FORMAT = 1
BUCKET = "farm"
REGION = "garage"
SERVERS = ("postgres", "valkey", "s3", "garage_rpc", "garage_admin")
PORTS = range(20_000, 32_000)
"""Below the ports that the kernel hands to outgoing connections, which could take one at any time."""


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

    @property
    def database_url(self) -> str:
        return f"postgresql://farm:{self.postgres_password}@127.0.0.1:{self.ports['postgres']}/postgres"

    @property
    def s3_endpoint(self) -> str:
        return f"http://127.0.0.1:{self.ports['s3']}"

    @property
    def garage_admin_url(self) -> str:
        return f"http://127.0.0.1:{self.ports['garage_admin']}"

    def save(self, folder: Folder) -> None:
        folder.write(IDENTITY_FILE, self.model_dump_json(indent=2))

    def settings(self) -> dict[str, str]:
        return {
            "FARM_DATABASE_URL": self.database_url,
            "FARM_REDIS_URL": f"redis://:{self.valkey_password}@127.0.0.1:{self.ports['valkey']}/0",
            "FARM_S3_ENDPOINT": self.s3_endpoint,
            "FARM_S3_REGION": REGION,
            "FARM_S3_BUCKET": BUCKET,
            "FARM_S3_ACCESS_KEY": self.s3_access_key,
            "FARM_S3_SECRET_KEY": self.s3_secret_key,
            "FARM_GARAGE_ADMIN_URL": self.garage_admin_url,
            "FARM_GARAGE_ADMIN_TOKEN": self.garage_admin_token,
        }


def read(folder: Folder) -> Identity:
    """The folder's identity, or a new one if it has none."""
    path = folder.path / IDENTITY_FILE
    if not path.exists():
        return Identity()
    identity = Identity.model_validate_json(path.read_bytes())
    if identity.format > FORMAT:
        raise SetupError(f"A newer release of diffusion-farm made {folder.path}. Upgrade this one.")
    return identity


def load(folder: Folder, api_port: int | None = None) -> Identity:
    """The identity with which to start the folder's servers. It is saved for the next start."""
    identity = with_free_ports(read(folder), api_port)
    identity.save(folder)
    return identity


def with_free_ports(identity: Identity, api_port: int | None = None) -> Identity:
    """Give a new port to each server that has none, or whose port the API or another program has taken."""
    reserved = [api_port] if api_port else []
    ports = {name: port for name, port in identity.ports.items() if port not in reserved and is_free(port)}
    for name in SERVERS:
        if name not in ports:
            ports[name] = free_port([*reserved, *ports.values()])
    return identity.model_copy(update={"ports": ports})


def is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def free_port(taken: Collection[int] = ()) -> int:
    while True:
        port = secrets.choice(PORTS)
        if port not in taken and is_free(port):
            return port
