"""Checks that a webhook came from the farm."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Protocol

from standardwebhooks import Webhook, WebhookVerificationError

from farm.spec.errors import SetupError, Unauthorized
from farm.spec.job import BatchSummary, Job
from farm.spec.values import Value


class Headers(Protocol):
    def items(self) -> Iterable[tuple[str, str]]: ...


class WebhookEvent(Value):
    id: str
    """The same for every repeat of one delivery."""
    type: str
    timestamp: datetime
    data: dict[str, Any]

    @property
    def job(self) -> Job | None:
        return Job(**self.data) if self.type.startswith("job.") else None

    @property
    def batch(self) -> BatchSummary | None:
        return BatchSummary(**self.data) if self.type.startswith("batch.") else None


def verify_webhook(body: bytes | str, headers: Headers, secret: str) -> WebhookEvent:
    """Check a webhook's signature and return its event. `body` is as it arrived, unparsed.

    Raises Unauthorized unless the farm signed it in the last five minutes.
    """
    secret = secret.strip()
    if not re.fullmatch(r"whsec_[A-Za-z0-9+/]{16,}=*", secret):
        raise SetupError("That is not a webhook secret. `farm webhooks secret` prints yours.")
    lowered = {name.lower(): value for name, value in headers.items()}
    try:
        event = Webhook(secret).verify(body, lowered)
    except (WebhookVerificationError, ValueError) as error:
        raise Unauthorized(f"The webhook is not genuine: {error}.", code="bad_signature") from None
    return WebhookEvent(**event | {"id": lowered["webhook-id"]})
