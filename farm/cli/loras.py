"""`farm loras`"""

from pathlib import Path

import click

from farm.cli.completion import lora_names
from farm.cli.connect import connected
from farm.cli.follow import upload_meter
from farm.cli.terminal import json_option, print_list, report, size
from farm.client import Client

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
name_argument = click.argument("name", shell_complete=lora_names)


@click.group()
def loras() -> None:
    """List, add and remove LoRAs."""


@loras.command("list")
@json_option
@connected
def list_loras(client: Client, as_json: bool) -> None:
    """List the LoRAs."""
    columns = {
        "LORA": lambda lora: f"{lora.name} (pinned)" if lora.pinned else lora.name,
        "SIZE": lambda lora: size(lora.bytes),
        "EXPERTS": lambda lora: ", ".join(lora.experts),
        "ABOUT": lambda lora: lora.about,
    }
    print_list(client.loras(), as_json, columns, "There are no LoRAs. `farm loras add NAME FILE` adds one.")


@loras.command()
@click.argument("name")
@click.argument("file", type=FILE, required=False)
@click.option("--high", type=FILE, help="For a model with two experts: the file for the high-noise one.")
@click.option("--low", type=FILE, help="The file for the low-noise one.")
@click.option("--about", help="For users: its model, its trigger words.")
@click.option("--pin", "pinned", is_flag=True, help="A worker that has used it never drops it.")
@json_option
@connected
def add(
    client: Client,
    name: str,
    file: Path | None,
    high: Path | None,
    low: Path | None,
    about: str | None,
    pinned: bool,
    as_json: bool,
) -> None:
    """Upload a LoRA from a .safetensors file. It replaces one of that name."""
    with upload_meter() as meter:
        lora = client.add_lora(name, file, high=high, low=low, about=about, pinned=pinned, meter=meter)
    report(lora, as_json, f"Added {name}. Use it with `farm render PROMPT --lora {name}`.")


@loras.command()
@name_argument
@json_option
@connected
def pin(client: Client, name: str, as_json: bool) -> None:
    """Have workers keep a LoRA once they have used it."""
    report(client.pin_lora(name), as_json, f"Pinned {name}.")


@loras.command()
@name_argument
@json_option
@connected
def unpin(client: Client, name: str, as_json: bool) -> None:
    """Undo `pin`."""
    report(client.unpin_lora(name), as_json, f"Unpinned {name}.")


@loras.command()
@name_argument
@connected
def remove(client: Client, name: str) -> None:
    """Remove a LoRA. Jobs that were submitted with it keep it."""
    client.remove_lora(name)
