"""Sends what the outbox holds, each delivery on a thread of its own, signed as Standard Webhooks lays down."""

import threading
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

import structlog
from pydantic_core import to_json
from standardwebhooks.webhooks import Webhook

from farm.server.accounts import accounts
from farm.server.db import Database, Row
from farm.server.jobs.present import Presenter
from farm.server.outbound import http
from farm.server.outbound.policy import Policy
from farm.server.settings import Settings
from farm.server.storage.bucket import Bucket
from farm.server.webhooks import outbox
from farm.server.webhooks.schedule import next_wait
from farm.spec.errors import FarmError, Unavailable
from farm.spec.job import DeliveryTry

TIMEOUT_SECONDS = 15
GONE = 410
MOST_IN_FLIGHT = 1024
log = structlog.get_logger()


class Courier:
    def __init__(self, settings: Settings, db: Database, bucket: Bucket) -> None:
        self.wake = threading.Event()
        self._settings, self._db, self._bucket = settings, db, bucket
        self._policy = Policy(settings.outbound_allow)
        self._sending: dict[str, Row] = {}

    def dispatch(self) -> bool:
        """Start the next delivery that is due and has room. Returns whether there was one."""
        sending = list(self._sending.values())
        if len(sending) >= MOST_IN_FLIGHT:
            return False
        traffic = Counter(lane for row in sending for lane in zip(row["lanes"], outbox.LANE_WIDTHS, strict=True))
        full = [lane for (lane, width), count in traffic.items() if count >= width]
        with self._db.begin() as tx:
            if (delivery := outbox.take(tx, TIMEOUT_SECONDS + 5, full)) is None:
                return False
            secrets = accounts.webhook_secrets(tx, delivery["account_id"])
        self._sending[delivery["id"]] = delivery
        threading.Thread(target=self._deliver, args=(delivery, secrets), daemon=True).start()
        return True

    def _deliver(self, delivery: Row, secrets: list[str]) -> None:
        try:
            tried, retry_after = self._send(delivery, secrets)
            retry_in = None
            if tried.error:
                log.info("webhook_failed", job=delivery["job_id"], delivery=delivery["id"], cause=tried.error)
                if delivery["type"] != "job.progress" and tried.status_code != GONE:
                    retry_in = next_wait(delivery["failures"] + 1, delivery["age"], retry_after)
            # If this can't be written, the reservation lapses and the event is sent again.
            with suppress(Unavailable), self._db.begin() as tx:
                outbox.settle(tx, delivery["id"], tried, retry_in)
        finally:
            self._sending.pop(delivery["id"], None)
            self.wake.set()

    def _send(self, delivery: Row, secrets: list[str]) -> tuple[DeliveryTry, str | None]:
        settings, now = self._settings, datetime.now(UTC)
        api_url = settings.public_url or f"http://127.0.0.1:{settings.port}"
        data = delivery["record"]
        if delivery["type"].startswith("job."):
            data = Presenter(self._bucket, settings.link_seconds, api_url, delivery["link_secret"]).job(data)
        body = to_json({"type": delivery["type"], "timestamp": delivery["created_at"], "data": data})
        headers = {
            "Content-Type": "application/json",
            "webhook-id": delivery["id"],
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(Webhook(key).sign(delivery["id"], now, body.decode()) for key in secrets),
        }
        try:
            reply = http.post(self._policy, delivery["url"], headers, body, TIMEOUT_SECONDS)
        except FarmError as error:
            return DeliveryTry(at=now, status_code=None, error=error.message), None
        refusal = None if reply.is_success else f"The receiver answered {reply.status_code}."
        return DeliveryTry(at=now, status_code=reply.status_code, error=refusal), reply.headers.get("Retry-After")
