"""diffusion-farm: the Python client, and the core that the API and the worker share."""

from farm.client import AsyncClient, Client, JobFailed, WebhookEvent, verify_webhook
from farm.spec.errors import (
    Conflict,
    FarmError,
    Forbidden,
    InvalidRequest,
    NotFound,
    OverLimit,
    SetupError,
    Unauthorized,
    Unavailable,
)
from farm.spec.job import Batch, Job

__all__ = [
    "AsyncClient",
    "Batch",
    "Client",
    "Conflict",
    "FarmError",
    "Forbidden",
    "InvalidRequest",
    "Job",
    "JobFailed",
    "NotFound",
    "OverLimit",
    "SetupError",
    "Unauthorized",
    "Unavailable",
    "WebhookEvent",
    "verify_webhook",
]
