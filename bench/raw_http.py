"""HTTP on bare sockets, for load that must cost little, since it shares the cores with the servers."""


def get_request(path, key):
    return f"GET {path} HTTP/1.1\r\nHost: farm\r\nAuthorization: Bearer {key}\r\n\r\n".encode()


async def read_reply(reader):
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    assert head.startswith(b"http/1.1 200"), head
    length = int(head.split(b"content-length:")[1].split()[0])
    await reader.readexactly(length)
