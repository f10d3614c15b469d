"""Every `FARM_*` setting of the API, the worker and the keeper."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from farm.spec.errors import SetupError
from farm.spec.values import invalid

NO_REDIS = "off"
"""As FARM_REDIS_URL: the process sends and hears no messages, and polls."""
Lower = Annotated[str, AfterValidator(str.lower)]


def _split(value: Any) -> Any:
    return tuple(filter(None, map(str.strip, value.split(",")))) if isinstance(value, str) else value


def _weights_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "diffusion-farm/weights"


class DatabaseSettings(BaseSettings):
    """All that `farm migrate` needs."""

    model_config = SettingsConfigDict(env_prefix="FARM_", env_ignore_empty=True, frozen=True)

    database_url: SecretStr
    admin_key: SecretStr | None = Field(None, min_length=24)


class Settings(DatabaseSettings):
    redis_url: SecretStr
    s3_bucket: str
    s3_endpoint: str | None = None
    s3_public_endpoint: str | None = None
    s3_region: str = "us-east-1"
    s3_access_key: str | None = None
    s3_secret_key: SecretStr | None = None
    s3_prefix: str = "farm"

    host: str = "127.0.0.1"
    port: int = Field(8700, ge=1, le=65535)
    api_processes: int = Field(2, ge=1)
    public_url: str | None = None
    link_seconds: int = Field(86400, ge=1, le=7 * 86400)
    default_model: str | None = None
    retention_days: float | None = Field(None, gt=0, le=36500)
    outbound_allow: Annotated[tuple[Lower, ...], NoDecode, BeforeValidator(_split)] = ()
    target_backlog_seconds: float = Field(300, gt=0)
    garage_admin_url: str | None = None
    garage_admin_token: SecretStr | None = None

    alive_file: Path | None = None
    lease_seconds: float = Field(15, ge=1)
    journal_seconds: float = Field(5, gt=0)
    hang_seconds: float = Field(600, gt=0)
    turn_seconds: float = Field(10, gt=0)
    model_wait_seconds: float = Field(86400, ge=0)
    max_batch: int = Field(16, ge=1)
    split_seconds: float | None = Field(None, ge=0, allow_inf_nan=False)
    compile: Literal["auto", "on", "off"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    preload: str = "demo"
    models: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)] = ()
    weights_dir: Path = Field(default_factory=_weights_dir)
    weights_cache_gb: float = Field(200, gt=0)


Kind = TypeVar("Kind", bound=DatabaseSettings)


def load(kind: type[Kind]) -> Kind:
    try:
        return kind()
    except ValidationError as error:
        problem = invalid(error)
        name = f"FARM_{(problem.param or '').upper()}"
        raise SetupError(
            f"{name}: {problem.message.partition(': ')[2]}. See docs/deployment.md. To join a farm that "
            "`farm up` runs, use the `set -a` command that it printed."
        ) from None
