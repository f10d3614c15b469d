"""`farm webhooks`, and the receiver that `listen` runs."""

import os
import time
from typing import TYPE_CHECKING, Any

import click
import httpx2

from farm.cli.accounts import grace_option
from farm.cli.connect import connect, connected
from farm.cli.follow import describe
from farm.cli.terminal import json_option, plain, report, say, tally
from farm.client import Client, WebhookEvent, verify_webhook
from farm.spec import limits
from farm.spec.errors import SetupError, Unauthorized

if TYPE_CHECKING:
    from http.server import ThreadingHTTPServer

PASSED_ON = ("content-type", "webhook-id", "webhook-timestamp", "webhook-signature", "x-request-id")


def _detail(event: WebhookEvent) -> str:
    job = event.job
    if job is None:
        return tally(event.data.get("counts", {}))
    if job.error:
        return job.error.message
    return job.outputs[0].url if job.outputs else describe(job)


def _line(event: WebhookEvent) -> str:
    return plain(f"{time.strftime('%X')}  {event.type:14}  {event.data.get('id')}  {_detail(event)}")


def _forward(url: str, body: bytes, headers: dict[str, str]) -> int:
    try:
        status = httpx2.post(url, content=body, headers=headers, timeout=10, trust_env=False).status_code
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        say(f"  Could not reach {url} ({type(error).__name__}). The farm will try again.")
        return 502
    say(f"  {url} answered {status}.")
    return status


def _receiver(port: int, secret: str, forward_to: str | None, as_json: bool) -> "ThreadingHTTPServer":
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    class Handler(BaseHTTPRequestHandler):
        timeout = 15

        def do_POST(self) -> None:
            self.send_response(self._receive())
            self.send_header("Content-Length", "0")
            self.end_headers()

        def _receive(self) -> int:
            """Check, print and forward the webhook. Returns the status to answer with."""
            length = self.headers.get("Content-Length", "")
            if not length.isdecimal():
                return 411
            if len(length) > 9 or int(length) > limits.BODY_BYTES:
                return 413
            body = self.rfile.read(int(length))
            try:
                event = verify_webhook(body, self.headers, secret)
            except Unauthorized as error:
                say(f"Refused a request. {error.message} Is it for another account, or was the secret rotated?")
                return 401
            click.echo(event.model_dump_json() if as_json else _line(event))
            headers = {name: self.headers.get(name, "") for name in PASSED_ON}
            return _forward(forward_to, body, headers) if forward_to else 204

        def log_message(self, format: str, *args: Any) -> None:
            pass

    try:
        return ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise SetupError(f"Can't listen on port {port}: {error.strerror}. Choose another with --port.") from None


@click.group()
def webhooks() -> None:
    """Try webhooks on this machine, and manage their secret."""


@webhooks.command()
@click.option("--port", type=click.IntRange(0, 65535), default=8701, show_default=True, help="0 takes any free one.")
@click.option("--forward-to", metavar="URL", help="Pass each on to your own handler, and give the farm its answer.")
@click.option("--json", "as_json", is_flag=True, help="Print each event as a line of JSON.")
def listen(port: int, forward_to: str | None, as_json: bool) -> None:
    """Receive webhooks, check their signatures and print them, until Ctrl-C."""
    allowed = os.environ.setdefault("FARM_OUTBOUND_ALLOW", "127.0.0.1")  # for a farm that this command starts
    with connect(workers=1) as farm, _receiver(port, farm.client.webhook_secret(), forward_to, as_json) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        say(f'Listening at {url}. Try: farm render "a red circle moving left" --webhook {url}')
        if farm.temporary:
            say(f"This farm may call {allowed}, and stops when this command does.")
        else:
            say("The farm must be on this machine and have FARM_OUTBOUND_ALLOW=127.0.0.1, or come through a tunnel.")
        server.serve_forever()


@webhooks.command()
@click.option("--rotate", is_flag=True, help="Make a new one.")
@grace_option
@json_option
@connected
def secret(client: Client, rotate: bool, grace_seconds: float, as_json: bool) -> None:
    """Print the secret that signs this account's webhooks."""
    found = client.rotate_webhook_secret(grace_seconds=grace_seconds) if rotate else client.webhook_secret()
    report({"secret": found}, as_json, found)


@webhooks.command()
@click.argument("delivery_id", metavar="DELIVERY")
@json_option
@connected
def redeliver(client: Client, delivery_id: str, as_json: bool) -> None:
    """Send a webhook again. `farm jobs deliveries` lists a job's."""
    delivery = client.redeliver(delivery_id)
    report(delivery, as_json, f"{delivery.type} will be sent again.")
