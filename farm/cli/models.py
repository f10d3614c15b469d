"""`farm models`"""

import json
from pathlib import Path
from typing import Any

import click

from farm.cli.check import check
from farm.cli.compare import compare
from farm.cli.completion import model_names
from farm.cli.connect import connect, connected
from farm.cli.follow import upload_meter
from farm.cli.terminal import json_option, pairs, print_facts, print_json, print_list, report
from farm.cli.verdicts import print_verdicts
from farm.client import Client
from farm.spec.card import Card, Motion, Options, Parameter
from farm.spec.errors import suggest
from farm.spec.weights import INDEXES

CALL_DEFAULTS = {"width", "height", "num_frames", "num_inference_steps", "guidance_scale", "negative_prompt"}
name_argument = click.argument("name", shell_complete=model_names)


def _options(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn `--set` pairs into a model's options. Dots nest: scheduler.config.shift=5."""
    known = CALL_DEFAULTS | Options.model_fields.keys()
    options: dict[str, Any] = {}
    for key, value in settings.items():
        head = key.partition(".")[0]
        if head not in known:
            raise click.BadParameter(f"There is no option '{head}'. {suggest(head, known)}", param_hint="--set")
        full_key = f"defaults.{key}" if key in CALL_DEFAULTS else key
        *groups, member = full_key.split(".")
        within = options
        for group in groups:
            within = within.setdefault(group, {})
            if not isinstance(within, dict):
                raise click.BadParameter(f"'{group}' has a value, so it can't have members too.", param_hint="--set")
        within[member] = value
    return options


def _absolute_file(path: Path) -> Path:
    """Resolve a file's folder only. In the Hub's cache, the file itself is a link to one with no suffix."""
    return path.parent.resolve() / path.name


def _local_path(source: str, *, upload: bool, has_runner: bool) -> Path | None:
    """The absolute path of a source on this machine. None for a Hub id, or a path that only workers have."""
    path = Path(source)
    if not (upload or path.exists() or source.startswith(".")):
        return None
    if (has_runner and path.is_dir()) or any((path / index).is_file() for index in INDEXES):
        return path.resolve()
    if path.is_file() and path.suffix in (".safetensors", ".gguf"):
        return _absolute_file(path)
    message = f"'{source}' is neither a folder with a model_index.json nor a .safetensors or .gguf file."
    raise click.BadParameter(message, param_hint="SOURCE")


def _parameter(name: str, parameter: Parameter) -> str:
    text = f"{name}: {' or '.join(parameter.types)}"
    if parameter.default is None:
        return text
    return f"{text} = {json.dumps(parameter.default, ensure_ascii=False)}"


def _motion_facts(motion: Motion | None) -> dict[str, str]:
    if motion is None:
        return {}
    return {
        "Clip": f"up to {motion.window} frames at {motion.fps:g} fps",
        "Long video": "yes" if motion.continuation else "no",
    }


def _card_facts(card: Card) -> dict[str, object]:
    sizes = [f"{width}x{height}" for width, height in card.sizes or []]
    inputs = [f"{name} (required)" if name in card.required_inputs else name for name in card.inputs]
    return {
        "Makes": card.kind,
        "Pipeline": card.pipeline,
        "Revision": card.revision,
        "Sizes": None if card.sound else ", ".join(sizes) or "any",
        **_motion_facts(card.motion),
        "Inputs": ", ".join(inputs),
        "LoRAs": {"none": "no", "single": "yes", "experts": "yes, as --high and --low"}[card.loras],
        "Schedulers": ", ".join(card.schedulers),
        "Abilities": ", ".join(ability for ability, held in card.abilities if held),
        "Parameters": [_parameter(name, each) for name, each in card.parameters.items() if name not in card.ignored],
    }


@click.group()
def models() -> None:
    """List, add and steer models."""


@models.command("list")
@json_option
@connected
def list_models(client: Client, as_json: bool) -> None:
    """List the models."""
    columns = {
        "MODEL": lambda model: f"{model.name} (default)" if model.default else model.name,
        "DOWNLOAD": lambda model: f"{model.download_gb:g} GB" if model.download_gb else "",
        "ABOUT": lambda model: model.about,
    }
    print_list(client.models(), as_json, columns, "There are no models.")


@models.command()
@name_argument
@json_option
@connected
def show(client: Client, name: str, as_json: bool) -> None:
    """Show what a model accepts, and which speed-ups are safe on it."""
    model = client.model(name)
    if as_json:
        print_json(model)
        return
    facts = _card_facts(model.card) if model.card else {"Card": "None yet. The first worker to load it makes one."}
    print_facts({"Model": model.name, "About": model.about, **facts})
    print_verdicts(model.verdicts)


@models.command()
@click.argument("name")
@click.argument("source", type=click.Path())
@click.option("--upload", is_flag=True, help="Put the local SOURCE in the bucket, where every worker can get it.")
@click.option("--set", "settings", multiple=True, callback=pairs, metavar="KEY=VALUE", help="See docs/models.md.")
@json_option
def add(name: str, source: str, upload: bool, settings: dict[str, Any], as_json: bool) -> None:
    """Add or replace a model.

    SOURCE is a Hub id, a diffusers folder or a .safetensors or .gguf checkpoint. Without --upload, every worker must
    have a folder or checkpoint at that same path.
    """
    options = _options(settings)
    path = _local_path(source, upload=upload, has_runner="runner" in options)
    low_noise = Path(str(options.get("low_noise", "")))
    if low_noise.is_file():
        options["low_noise"] = str(_absolute_file(low_noise))
    with connect() as farm:
        if upload and path:
            with upload_meter() as meter:
                model = farm.client.upload_model(name, path, meter=meter, **options)
        else:
            model = farm.client.add_model(name, str(path or source), **options)
    report(model, as_json, f"Added {name}. A worker loads it when a job first asks for it.")


@models.command()
@name_argument
@click.option("--revision", help="A branch, tag or commit on the Hub. By default, the same again.")
@json_option
@connected
def reload(client: Client, name: str, revision: str | None, as_json: bool) -> None:
    """Have workers take a model's weights afresh, with no restart."""
    report(client.reload_model(name, revision), as_json, f"Workers will take the new weights of {name}.")


@models.command()
@name_argument
@json_option
@connected
def pause(client: Client, name: str, as_json: bool) -> None:
    """Start no more of a model's jobs. They are still accepted."""
    demand = client.pause_model(name)
    report(demand, as_json, f"Paused {name}, with {demand.running} running and {demand.queued} queued.")


@models.command()
@name_argument
@json_option
@connected
def resume(client: Client, name: str, as_json: bool) -> None:
    """Undo `pause`."""
    demand = client.resume_model(name)
    report(demand, as_json, f"Resumed {name}, with {demand.queued} queued.")


@models.command()
@name_argument
@connected
def remove(client: Client, name: str) -> None:
    """Remove a model that has no unfinished jobs."""
    client.remove_model(name)


models.add_command(check)
models.add_command(compare)
