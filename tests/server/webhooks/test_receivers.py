"""Receivers take turns, however many deliveries each is due."""

import secrets

import pytest

from tests.support.harness import Receiver

BACKLOG = 300

COPY_DELIVERY = """
INSERT INTO deliveries (id, account_id, subject, type, url, lanes, record)
SELECT 'msg_' || n, account_id, 'batch_' || n, 'batch.finished', url,
       lanes[:2] || (lanes[3] || n %% %(paths)s), '{}'
FROM deliveries, generate_series(1, %(count)s) n RETURNING id"""


@pytest.mark.parametrize("paths", [1, BACKLOG])
def test_a_backlog_does_not_go_before_other_receivers(api_only, courier, fake_worker, receiver, paths):
    stranger = fake_worker.account(secrets.token_hex(4))
    with Receiver() as flooded:
        fake_worker.submit(webhook={"url": flooded.url})
        fake_worker.finish()
        api_only.sql(COPY_DELIVERY, count=BACKLOG, paths=paths)
        for account in (fake_worker, stranger):
            account.submit(webhook={"url": receiver.url})
            account.finish()

        for _ in range(4):
            assert courier.dispatch()
        started = "SELECT id FROM deliveries WHERE url = %(url)s AND (sending_until IS NOT NULL OR tries <> '[]')"
        assert len(api_only.sql(started, url=f"{receiver.url}/")) == 2
