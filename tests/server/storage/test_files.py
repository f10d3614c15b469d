"""Deleting uploads whose retention is over."""

from farm.server.storage import files
from tests.support.fake_worker import FakeWorker

ADD_EXPIRED = """
WITH stored AS (INSERT INTO objects (key) SELECT 'expired-' || n FROM generate_series(1, %(count)s) n RETURNING key)
INSERT INTO files (id, account_id, key, bytes, expires_at)
SELECT 'file_' || key, %(account)s, key, 1, now() FROM stored RETURNING id"""
EXPIRED = "SELECT id FROM files WHERE expires_at <= now()"


def test_a_backlog_goes_a_page_at_a_time_and_a_file_in_use_holds_up_no_other(api_only):
    worker = FakeWorker(api_only)
    in_use, *_ = api_only.sql(ADD_EXPIRED, count=files.EXPIRED_AT_ONCE + 2, account=worker.caller.account_id)
    with api_only.db.begin() as submission:
        submission.run("SELECT FROM files WHERE id = %(id)s FOR KEY SHARE", id=in_use["id"])
        assert [worker.do(files.delete_expired) for _ in range(2)] == [True, False]
        assert api_only.sql(EXPIRED) == [in_use]
    worker.do(files.delete_expired)
    assert api_only.sql(EXPIRED) == []
