"""The dashboard behind a proxy that ends TLS, and serves the farm under a path."""

import shutil
import ssl
import subprocess
import threading
import zipfile
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from playwright.sync_api import expect

from tests.support.fake_worker import FakeWorker
from tests.support.samples import picture

PREFIX = "/tools/farm"
HOP_BY_HOP = {"host", "connection", "transfer-encoding", "content-length"}


def self_signed(folder):
    pem = folder / "proxy.pem"
    options = ["-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1", "-keyout", pem, "-out", pem]
    subprocess.run(["openssl", "req", *options], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    return context


@contextmanager
def proxy_to(url, tls):
    """Yields the farm's public address. As nginx does by default, it tells the farm neither its host nor its scheme."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{PREFIX}/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: value for name, value in self.headers.items() if name.lower() not in HOP_BY_HOP}
            with suppress(OSError, httpx2.TransportError):
                reply = upstream.request(self.command, self.path.removeprefix(PREFIX), headers=headers, content=body)
                self.send_response_only(reply.status_code)
                for name, value in reply.headers.multi_items():
                    if name not in HOP_BY_HOP:
                        self.send_header(name, value)
                self.send_header("Content-Length", str(len(reply.content)))
                self.end_headers()
                self.wfile.write(reply.content)

        do_GET = do_POST = do_DELETE = forward

    with httpx2.Client(base_url=url, timeout=60) as upstream, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        upstream.cookies.jar.set_cookie = lambda cookie: None  # only the browser may remember the session
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.handle_error = lambda *_: None  # a browser breaks off its first handshake with an unknown certificate
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}{PREFIX}"
        finally:
            server.shutdown()


@pytest.mark.skipif(not shutil.which("openssl"), reason="the proxy's certificate takes openssl")
def test_the_main_path_works_over_https_under_a_path(page, site, tmp_path):
    with proxy_to(site.url, self_signed(tmp_path)) as public_url:
        site.start("api", public_url=public_url)
        page.goto(site.client.sign_in_link())
        page.get_by_label("Prompt", exact=True).fill("red")
        [cookie] = page.context.cookies()
        assert cookie["secure"]
        assert cookie["path"] == PREFIX
        (tmp_path / "start.png").write_bytes(picture())
        page.get_by_label("Start from a picture").set_input_files(tmp_path / "start.png")
        page.get_by_role("button", name="Render").click()
        page.get_by_role("button", name="Cancel").click()
        page.get_by_role("button", name="Delete").click()
        page.wait_for_url(f"{public_url}/gallery")

        site.client.submit_batch([{"prompt": "red", "name": "shot"}])
        FakeWorker(site).finish()
        page.get_by_role("link", name="Batches").click()
        page.get_by_role("link", name="shot").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download all").click()
        assert zipfile.ZipFile(download.value.path()).namelist() == ["shot.mp4"]
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("API key")).to_be_visible()
        assert page.url == f"{public_url}/"
        page.close()  # while the proxy is there for its last requests
