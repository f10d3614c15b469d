"""Files that the API accepts as inputs, for tests in which no worker reads them."""

import base64

PNG = base64.b64decode("iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==")
"""One black pixel."""
MP4_HEAD = b"\0\0\0\x10ftypisom\0\0\0\0"


def data_url(content):
    return f"data:;base64,{base64.b64encode(content).decode()}"
