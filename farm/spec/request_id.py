"""The id by which a call to the API is followed through the logs, to its jobs' webhooks."""

import re

REQUEST_ID_HEADER = "X-Request-Id"
SANE_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:;=+/@-]{1,128}")
"""Enough for UUIDs, base64 and tracing headers, and safe in a header, a log and a page."""
