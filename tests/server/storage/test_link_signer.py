"""The farm's own signatures are botocore's."""

from datetime import datetime
from unittest.mock import patch
from urllib.parse import parse_qs, quote, urlsplit

from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials
from hypothesis import given
from hypothesis import strategies as st

from farm.server.storage.links import LinkSigner

ADDRESSES = [
    "http://127.0.0.1:3900/farm/",
    "https://farm.store.test/",
    "https://Store.test:443/base/farm/",
    "http://[::1]:80/farm/",
]
TEXT = st.text(st.characters(codec="utf-8"), min_size=1)


@given(st.sampled_from(ADDRESSES), TEXT, TEXT, st.none() | TEXT)
def test_a_link_is_what_botocore_would_sign(address, key, filename, token):
    credentials = ReadOnlyCredentials("access", "secret", token)
    link = urlsplit(LinkSigner(address, "region", "s3").sign(credentials, key, 60, filename))
    query = parse_qs(link.query)

    disposition = quote(f"inline; filename*=UTF-8''{quote(filename, safe='')}", safe="")
    request = AWSRequest("GET", f"{address}{quote(key)}?response-content-disposition={disposition}")
    signed_at = datetime.fromisoformat(query["X-Amz-Date"][0])
    with patch("botocore.auth.get_current_datetime", return_value=signed_at):
        S3SigV4QueryAuth(credentials, "s3", "region", 60).add_auth(request)

    expected = urlsplit(request.url)
    assert link.path == expected.path
    assert query == parse_qs(expected.query)
