"""The `farm` command. Server packages are imported only by the commands that need them."""

from typing import Any

import click

from farm.cli import (
    accounts,
    batches,
    completion,
    doctor,
    jobs,
    loras,
    models,
    queue,
    render,
    roles,
    submit,
    webhooks,
    workers,
)
from farm.cli.terminal import INTERRUPTED, exit_code, plain, say
from farm.spec.errors import FarmError

SECTIONS: dict[str, list[click.Command]] = {
    "Render": [render.render, submit.submit, jobs.jobs, batches.batches, webhooks.webhooks, accounts.dashboard],
    "Manage": [models.models, loras.loras, workers.workers, queue.queue, queue.usage, accounts.keys, accounts.accounts],
    "Run a farm": [*roles.COMMANDS, doctor.doctor, completion.completion],
}


class Farm(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FarmError as error:
            say("Error: " + "\n".join(map(plain, error.message.split("\n"))))
            ctx.exit(exit_code(error))
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            cause = f"{plain(error.filename)}: {error.strerror}." if error.filename else str(error)
            raise click.ClickException(cause) from None
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:10}", c.get_short_help_str(80)) for c in commands if not c.hidden])


@click.group(
    cls=Farm,
    commands=[command for commands in SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="diffusion-farm")
def farm() -> None:
    """A render farm for diffusers pipelines.

    Commands talk to the farm at FARM_URL with FARM_API_KEY. Without FARM_URL they use the local
    farm, which they start for the duration if it isn't up.
    """


def main() -> None:
    farm(prog_name="farm")
