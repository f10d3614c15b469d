"""The `farm` command. `--help` imports only click, and server packages are imported by the commands that need them."""

from typing import Any

import click

CONTENTS = {
    "Render": {
        "render": "Render a prompt and save the result.",
        "submit": "Render a shot list: CSV, JSON or JSON Lines.",
        "jobs": "List, watch, download, cancel and retry jobs.",
        "batches": "The jobs of one submission, as one.",
        "files": "List and delete uploads.",
        "webhooks": "Try webhooks on this machine.",
        "dashboard": "Get a link to the dashboard.",
    },
    "Manage": {
        "models": "List, add, check, reload and pause models.",
        "loras": "List, add and remove LoRAs.",
        "workers": "Look at, steer and invite workers.",
        "queue": "Show each model's backlog.",
        "usage": "Show GPU time by account and model.",
        "keys": "Make, rotate and revoke API keys.",
        "accounts": "List, limit and erase accounts.",
    },
    "Run a farm": {
        "up": "Run a whole farm on this machine.",
        "api": "Serve the HTTP API.",
        "worker": "Render jobs on this machine's GPUs.",
        "keeper": "Deliver webhooks, recover lost jobs, sweep the bucket.",
        "migrate": "Create or update the database.",
        "backup": "Save the local farm to one file.",
        "restore": "Make a local farm from a backup.",
        "reconcile": "Match a restored database to its bucket.",
        "doctor": "Find what is wrong, and its remedy.",
        "completion": "Make Tab complete in your shell.",
    },
}


class LazyGroup(click.Group):
    """Imports the commands only when one is run or completed. `--help` prints CONTENTS instead."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        from farm.cli.commands import COMMANDS

        self.commands = {str(command.name): command for command in COMMANDS}
        return sorted(self.commands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.commands[cmd_name] if cmd_name in self.list_commands(ctx) else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, entries in CONTENTS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:10}", summary) for name, summary in entries.items()])

    def invoke(self, ctx: click.Context) -> Any:
        from farm.cli.commands import exit_on_failure

        with exit_on_failure():
            return super().invoke(ctx)


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="diffusion-farm")
def farm() -> None:
    """A render farm for diffusers pipelines.

    Commands talk to the farm at FARM_URL with FARM_API_KEY. Without FARM_URL they use the local
    farm, which they start for the duration if it isn't up.
    """


def main() -> None:
    farm(prog_name="farm")
