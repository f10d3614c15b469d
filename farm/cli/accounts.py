"""`farm keys`, `farm accounts` and `farm dashboard`"""

from typing import get_args

import click

from farm.cli.connect import connected, running_farm
from farm.cli.terminal import json_option, local_time, print_facts, print_json, print_list, report, say
from farm.client import Client
from farm.client.accounts import DAY
from farm.spec.admin import Account, IssuedKey, Restricted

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
        "REVOKED AT": lambda key: local_time(key.revoked_at),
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
    """List, limit and erase accounts, and make models private to some."""


def _seconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:,.1f}"


def _budget(seconds: float | None) -> str:
    return "no budget" if seconds is None else f"{_seconds(seconds)} a month"


def _name(account: Account) -> str:
    return f"{account.name} (being erased)" if account.erasing else account.name


@accounts.command("list")
@json_option
@connected
def list_accounts(client: Client, as_json: bool) -> None:
    """List accounts, with this month's GPU-seconds."""
    columns = {
        "ACCOUNT": _name,
        "QUEUED": lambda account: account.queued,
        "RUNNING": lambda account: account.running,
        "GPU-S USED": lambda account: _seconds(account.used_gpu_seconds),
        "GPU-S COMMITTED": lambda account: _seconds(account.committed_gpu_seconds),
        "GPU-S BUDGET": lambda account: _seconds(account.budget_gpu_seconds),
    }
    print_list(client.accounts(), as_json, columns, "There are no accounts.")


@accounts.command("set")
@click.argument("account")
@click.option("--max-priority", type=int)
@click.option("--max-queued", type=int)
@click.option("--max-running", type=int, help="Jobs at once; 0 for no cap.")
@click.option("--requests-per-second", type=int)
@click.option("--budget-gpu-seconds", type=float, help="For each calendar month in UTC.")
@click.option("--no-budget", is_flag=True, help="Remove the budget.")
@json_option
@connected
def set_limits(client: Client, /, account: str, no_budget: bool, as_json: bool, **limits: float | None) -> None:
    """Change the limits that are given, and show them all."""
    given: dict[str, float | None] = {name: value for name, value in limits.items() if value is not None}
    if no_budget:
        if "budget_gpu_seconds" in given:
            raise click.UsageError("Give --budget-gpu-seconds or --no-budget, not both.")
        given["budget_gpu_seconds"] = None
    now = client.set_limits(account, **given)
    if as_json:
        print_json(now)
    else:
        in_words = {"max_running": now.max_running or "no cap", "budget_gpu_seconds": _budget(now.budget_gpu_seconds)}
        print_facts(now.model_dump() | in_words)


@accounts.command()
@click.argument("account")
@click.confirmation_option(prompt="This deletes the account's keys, jobs, files and usage for good. Go on?")
@connected
def erase(client: Client, account: str) -> None:
    """Delete an account and all that it stored, running jobs too."""
    client.erase_account(account)


kind_argument = click.argument("kind", type=click.Choice(get_args(Restricted)))


@accounts.command()
@kind_argument
@click.argument("name")
@click.argument("allowed", metavar="[ACCOUNT]...", nargs=-1)
@json_option
@connected
def restrict(client: Client, kind: Restricted, name: str, allowed: tuple[str, ...], as_json: bool) -> None:
    """Let only these accounts, and admins, use a model or a LoRA."""
    restriction = client.restrict(kind, name, allowed)
    known = client.models() if kind == "model" else client.loras()
    if name not in [each.name for each in known]:
        say(f"There is no {kind} '{name}' yet. This holds once it is added.")
    report(restriction, as_json, f"{name} is for {', '.join(['admins', *restriction.accounts])}.")


@accounts.command()
@kind_argument
@click.argument("name")
@connected
def unrestrict(client: Client, kind: Restricted, name: str) -> None:
    """Let every account use a model or a LoRA."""
    client.lift_restriction(kind, name)


@accounts.command()
@json_option
@connected
def restrictions(client: Client, as_json: bool) -> None:
    """List the models and LoRAs that are private."""
    columns = {
        "KIND": lambda restriction: restriction.kind,
        "NAME": lambda restriction: restriction.name,
        "ACCOUNTS": lambda restriction: ", ".join(restriction.accounts),
    }
    print_list(client.restrictions(), as_json, columns, "Every account may use every model and LoRA.")


@click.command()
@json_option
def dashboard(as_json: bool) -> None:
    """Print a link that signs a browser in to the dashboard."""
    with running_farm() as client:
        url = client.sign_in_link()
    say("This link works once, within an hour.")
    report({"url": url}, as_json, url)
