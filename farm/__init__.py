"""diffusion-farm: the Python client, and the core that the API and the worker share."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from farm.client import AsyncClient, Client, JobFailed, WebhookEvent, verify_webhook
    from farm.spec.errors import (
        Conflict,
        FarmError,
        Forbidden,
        InvalidRequest,
        NotFound,
        OverBudget,
        OverLimit,
        SetupError,
        Unauthorized,
        Unavailable,
    )
    from farm.spec.job import Batch, Job
else:

    def __getattr__(name):
        """Import a public name on its first use, since `farm --help` and the engine's process need none."""
        if name in __all__:
            for module_name in ("farm.spec.errors", "farm.spec.job", "farm.client"):
                module = import_module(module_name)
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module 'farm' has no attribute '{name}'")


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
    "OverBudget",
    "OverLimit",
    "SetupError",
    "Unauthorized",
    "Unavailable",
    "WebhookEvent",
    "verify_webhook",
]
