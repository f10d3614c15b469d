"""Sends what the outbox holds, each delivery on a thread of its own, signed as Standard Webhooks lays down."""

import threading
from datetime import UTC, datetime

import structlog
from pydantic_core import to_json
from standardwebhooks.webhooks import Webhook

from farm.server.accounts import accounts
from farm.server.db import Database
from farm.server.jobs import outbox, snapshots
from farm.server.jobs.present import Presenter
from farm.server.outbound import http
from farm.server.outbound.policy import Policy
from farm.server.settings import Settings
from farm.server.storage.bucket import Bucket
from farm.server.webhooks.receivers import Branch, Reserved, Turns
from farm.server.webhooks.schedule import next_wait
from farm.spec.errors import FarmError, Unavailable
from farm.spec.job import DeliveryTry
from farm.spec.request_id import REQUEST_ID_HEADER

TIMEOUT_SECONDS = 15
RESERVATION_SECONDS = TIMEOUT_SECONDS + 5
GONE = 410
MOST_IN_FLIGHT = 1024
log = structlog.get_logger()


class Courier:
    def __init__(self, settings: Settings, db: Database, bucket: Bucket) -> None:
        self.wake = threading.Event()
        self._settings = settings
        self._db = db
        self._bucket = bucket
        self._policy = Policy(settings.outbound_allow)
        self._turns = Turns()
        self._in_flight: dict[str, Branch] = {}
        """The receiver of each delivery that is being sent."""

    def dispatch(self) -> bool:
        """Start the next delivery that is due and has room. Returns whether there was one."""
        busy = list(self._in_flight.values())
        if len(busy) >= MOST_IN_FLIGHT:
            return False
        with self._db.begin() as tx:
            delivery = self._turns.reserve_next(tx, busy, RESERVATION_SECONDS)
            if delivery is None:
                return False
            secrets = accounts.webhook_secrets(tx, delivery.account_id)
        self._in_flight[delivery.id] = delivery.receiver
        threading.Thread(target=self._deliver, args=(delivery, secrets), daemon=True).start()
        return True

    def _deliver(self, delivery: Reserved, secrets: list[str]) -> None:
        try:
            tried, retry_after = self._send(delivery, secrets)
            retry_in = None
            if tried.error and delivery.type != "job.progress" and tried.status_code != GONE:
                retry_in = next_wait(delivery.failures + 1, delivery.age_seconds, retry_after)
            _log(delivery, tried)
            with self._db.begin() as tx:
                outbox.settle(tx, delivery.id, tried, retry_in)
        except Unavailable:
            pass  # the reservation lapses, and the event is sent again
        finally:
            self._in_flight.pop(delivery.id, None)
            self.wake.set()

    def _send(self, delivery: Reserved, secrets: list[str]) -> tuple[DeliveryTry, str | None]:
        """Post a delivery. Returns how it went, and the receiver's Retry-After."""
        now = datetime.now(UTC)
        body = self._body(delivery)
        signatures = [Webhook(secret).sign(delivery.id, now, body.decode()) for secret in secrets]
        headers = {
            "Content-Type": "application/json",
            "webhook-id": delivery.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signatures),
        }
        if delivery.request_id:
            headers[REQUEST_ID_HEADER] = delivery.request_id
        try:
            reply = http.post(self._policy, delivery.url, headers, body, TIMEOUT_SECONDS)
        except FarmError as error:
            return DeliveryTry(at=now, status_code=None, error=error.message), None
        refusal = None if reply.is_success else f"The receiver answered {reply.status_code}."
        tried = DeliveryTry(at=now, status_code=reply.status_code, error=refusal)
        return tried, reply.headers.get("Retry-After")

    def _body(self, delivery: Reserved) -> bytes:
        data: object = delivery.record
        if delivery.type.startswith("job."):
            settings = self._settings
            api_url = settings.public_url or f"http://127.0.0.1:{settings.port}"
            presenter = Presenter(self._bucket, settings.link_seconds, api_url, delivery.link_secret)
            with self._db.read() as tx:
                record = snapshots.restore(tx, delivery.record)
            data = presenter.job(record)
        return to_json({"type": delivery.type, "timestamp": delivery.created_at, "data": data})


def _log(delivery: Reserved, tried: DeliveryTry) -> None:
    own = log.bind(job=delivery.job_id, request_id=delivery.request_id, delivery=delivery.id, type=delivery.type)
    if tried.error:
        own.info("webhook_failed", cause=tried.error)
    elif delivery.type != "job.progress":
        own.info("webhook_delivered")
