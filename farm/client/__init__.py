"""The Python client."""

from farm.client.blocking import Client
from farm.client.client import AsyncClient, JobFailed
from farm.client.webhooks import WebhookEvent, verify_webhook

__all__ = ["AsyncClient", "Client", "JobFailed", "WebhookEvent", "verify_webhook"]
