"""Signs download links by AWS Signature Version 4.

botocore derives the day's key again for each link, and parses the address several times. One batch
can have 320,000 links, so this derives the key once. A test holds the result to botocore's.
"""

import hashlib
import hmac
import time
from dataclasses import dataclass
from functools import cached_property, lru_cache
from urllib.parse import SplitResult, quote, urlsplit

from botocore.credentials import ReadOnlyCredentials

ALGORITHM = "AWS4-HMAC-SHA256"
DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@dataclass(frozen=True)
class LinkSigner:
    address: str
    """The bucket's, ending in a slash."""
    region: str
    service: str

    def sign(self, credentials: ReadOnlyCredentials, key: str, seconds: int, filename: str) -> str:
        """A link that shows the object under a file name, for so many seconds."""
        timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        scope = f"{timestamp[:8]}/{self.region}/{self.service}/aws4_request"
        disposition = _escape(f"inline; filename*=UTF-8''{_escape(filename)}")
        common = _common_query(credentials, scope, timestamp, seconds)
        query = f"{common}&response-content-disposition={disposition}"
        path = quote(key)
        request = f"GET\n{self._parts.path}{path}\n{query}\nhost:{self._host}\n\nhost\nUNSIGNED-PAYLOAD"
        to_sign = f"{ALGORITHM}\n{timestamp}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
        signature = hmac.digest(_signing_key(credentials, scope), to_sign.encode(), "sha256")
        return f"{self.address}{path}?{query}&X-Amz-Signature={signature.hex()}"

    @cached_property
    def _parts(self) -> SplitResult:
        return urlsplit(self.address)

    @cached_property
    def _host(self) -> str:
        """As a client will send it."""
        host = self._parts.netloc.rpartition("@")[2].lower()
        return host.removesuffix(DEFAULT_PORTS[self._parts.scheme])


def _escape(text: str) -> str:
    return quote(text, safe="")


@lru_cache(maxsize=8)
def _common_query(credentials: ReadOnlyCredentials, scope: str, timestamp: str, seconds: int) -> str:
    """The parameters that all links of one second share, in the sorted order that is signed."""
    parameters = {
        "X-Amz-Algorithm": ALGORITHM,
        "X-Amz-Credential": f"{credentials.access_key}/{scope}",
        "X-Amz-Date": timestamp,
        "X-Amz-Expires": str(seconds),
        "X-Amz-Security-Token": credentials.token,
        "X-Amz-SignedHeaders": "host",
    }
    return "&".join(f"{name}={_escape(value)}" for name, value in parameters.items() if value)


@lru_cache(maxsize=8)
def _signing_key(credentials: ReadOnlyCredentials, scope: str) -> bytes:
    key = f"AWS4{credentials.secret_key}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
