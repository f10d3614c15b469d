"""An account lists and deletes its own uploads."""

from tests.support.command import run, said
from tests.support.customers import customer

MANY_FILES = """
WITH stored AS (INSERT INTO objects (key) SELECT %(name)s || n FROM generate_series(1, 250) n RETURNING key)
INSERT INTO files (id, account_id, key, bytes)
SELECT 'file_' || key, (SELECT id FROM accounts WHERE name = %(name)s), key, 1 FROM stored RETURNING id"""


def test_uploads_are_listed_newest_first_and_only_to_their_account(api_only):
    with customer(api_only) as client:
        older = [row["id"] for row in api_only.sql(MANY_FILES, name=client.name)]
        newest = client.upload(b"content")
        assert [file.id for file in client.files()] == [newest, *reversed(older)]
        assert newest not in [file.id for file in api_only.client.files()]
        assert said(api_only, "files", "list", "--account", client.name)[0] == {
            "id": newest,
            "bytes": 7,
            "expires_at": None,
        }
        run(api_only, "files", "delete", newest, "--account", client.name)
        assert len(client.files()) == len(older)
