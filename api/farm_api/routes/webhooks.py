"""The signing secret, the delivery log and redelivery."""

from flask import Response

from farm.server.accounts import accounts
from farm.server.db import Tx
from farm.server.jobs import batches, outbox
from farm.spec.admin import Rotation
from farm.spec.job import Delivery
from farm.spec.values import Value
from farm_api.auth import keyed
from farm_api.context import caller, farm, reply
from farm_api.paging import in_pages
from farm_api.params import ById
from farm_api.replies import json_listing, streamed

routes = keyed("webhooks")


class Secret(Value):
    secret: str


class Deliveries(Value):
    data: list[Delivery]


@routes.get("/webhooks/secret", responses={200: Secret})
def get_secret() -> Response:
    """The secret that signs this account's webhooks"""
    with farm().db.read() as tx:
        return reply(Secret(secret=accounts.webhook_secrets(tx, caller().account_id)[0]))


@routes.post("/webhooks/secret/rotate", responses={200: Secret})
def rotate_secret(body: Rotation) -> Response:
    """Make a new secret. Webhooks carry both signatures until the grace period ends"""
    with farm().db.begin() as tx:
        return reply(Secret(secret=accounts.rotate_webhook_secret(tx, caller().account_id, body.grace_seconds)))


@routes.get("/jobs/<id>/deliveries", responses={200: Deliveries})
def list_deliveries(path: ById) -> Response:
    """A job's webhook deliveries, each with its tries"""
    farm().reader.get(caller().account_id, path.id)
    return _deliveries_reply(path.id)


@routes.get("/batches/<id>/deliveries", responses={200: Deliveries})
def list_batch_deliveries(path: ById) -> Response:
    """The delivery of a batch's `batch.finished`, with its tries"""
    with farm().db.read() as tx:
        batches.summary(tx, caller().account_id, path.id)
    return _deliveries_reply(path.id)


def _deliveries_reply(subject: str) -> Response:
    def read_page(tx: Tx, last: Delivery | None, limit: int) -> list[Delivery]:
        return outbox.page_of(tx, subject, last, limit)

    return streamed(json_listing("data", in_pages(read_page)))


@routes.post("/deliveries/<id>/redeliver", responses={202: Delivery})
def redeliver(path: ById) -> Response:
    """Send a webhook again, under the same webhook-id"""
    with farm().db.begin() as tx:
        delivery = outbox.redeliver(tx, caller().account_id, path.id)
    farm().bus.webhooks_due()
    return reply(delivery, 202)
