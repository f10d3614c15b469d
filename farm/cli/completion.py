"""Shell completion, of commands and options and of the names that a running farm knows."""

from collections.abc import Callable, Iterable
from contextlib import suppress

import click

from farm.cli.connect import running_farm
from farm.client import Client
from farm.spec.errors import FarmError

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def _from_farm(names: Callable[[Client], Iterable[str]]) -> Completer:
    def complete(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
        with suppress(FarmError), running_farm() as client:
            return [name for name in names(client) if name.startswith(typed)]
        return []

    return complete


job_ids = _from_farm(lambda client: (job.id for job in client.jobs(limit=50)))
model_names = _from_farm(lambda client: (model.name for model in client.models()))
lora_names = _from_farm(lambda client: (lora.name for lora in client.loras()))
worker_ids = _from_farm(lambda client: (worker.id for worker in client.workers()))


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete.

    \b
    In ~/.bashrc:                   eval "$(farm completion bash)"
    In ~/.zshrc, after compinit:    eval "$(farm completion zsh)"
    In ~/.config/fish/config.fish:  farm completion fish | source
    """
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "farm", "_FARM_COMPLETE", f"{shell}_source")
