"""`farm keys`, `farm accounts` and `farm dashboard`"""

import click

from farm.cli.connect import connected, running_farm
from farm.cli.terminal import json_option, print_facts, print_json, print_list, report, say
from farm.client import Client
from farm.client.accounts import DAY
from farm.spec.admin import IssuedKey

grace_option = click.option(
    "--grace-seconds", type=float, default=DAY, show_default=True, help="How long the old one still works."
)


def _show_key(issued: IssuedKey, as_json: bool) -> None:
    if not as_json:
        say(f"{issued.id} is shown only now:")
    report(issued, as_json, issued.key)


@click.group()
def keys() -> None:
    """Make, rotate and revoke API keys."""


@keys.command("list")
@json_option
@connected
def list_keys(client: Client, as_json: bool) -> None:
    """List keys."""
    columns = {
        "KEY": lambda key: key.id,
        "ACCOUNT": lambda key: key.name,
        "ADMIN": lambda key: "yes" if key.admin else "",
        "ENDS IN": lambda key: key.hint,
        "REVOKED AT": lambda key: key.revoked_at and f"{key.revoked_at.astimezone():%Y-%m-%d %H:%M}",
    }
    print_list(client.keys(), as_json, columns, "There are no keys.")


@keys.command()
@click.argument("account")
@click.option("--admin", is_flag=True)
@json_option
@connected
def create(client: Client, account: str, admin: bool, as_json: bool) -> None:
    """Make a key for an account, new or not."""
    _show_key(client.create_key(account, admin=admin), as_json)


@keys.command()
@click.argument("key_id")
@grace_option
@json_option
@connected
def rotate(client: Client, key_id: str, grace_seconds: float, as_json: bool) -> None:
    """Replace a key."""
    _show_key(client.rotate_key(key_id, grace_seconds=grace_seconds), as_json)


@keys.command()
@click.argument("key_id")
@connected
def revoke(client: Client, key_id: str) -> None:
    """Revoke a key at once."""
    client.revoke_key(key_id)


@click.group()
def accounts() -> None:
    """Set an account's limits."""


@accounts.command("set")
@click.argument("account")
@click.option("--max-priority", type=int)
@click.option("--max-queued", type=int)
@click.option("--max-running", type=int, help="Jobs at once; 0 for no cap.")
@click.option("--requests-per-second", type=int)
@json_option
@connected
def set_limits(client: Client, /, account: str, as_json: bool, **limits: int | None) -> None:
    """Change the limits that are given, and show them all."""
    now = client.set_limits(account, **{name: value for name, value in limits.items() if value is not None})
    if as_json:
        print_json(now)
    else:
        print_facts(now.model_dump())


@click.command()
@json_option
def dashboard(as_json: bool) -> None:
    """Print a link that signs a browser in to the dashboard."""
    with running_farm() as client:
        url = client.sign_in_link()
    say("This link works once, within an hour.")
    report({"url": url}, as_json, url)
