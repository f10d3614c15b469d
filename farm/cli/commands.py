"""The table of every command, and how one that fails ends."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from farm.cli.accounts import accounts, dashboard, keys
from farm.cli.backups import backup, reconcile, restore
from farm.cli.batches import batches
from farm.cli.completion import completion
from farm.cli.connect import account_option
from farm.cli.doctor import doctor
from farm.cli.files import files
from farm.cli.jobs import jobs
from farm.cli.loras import loras
from farm.cli.models import models
from farm.cli.queue import queue, usage
from farm.cli.render import render
from farm.cli.roles import api, keeper, migrate, provision_garage, up, worker
from farm.cli.submit import submit
from farm.cli.terminal import plain, say
from farm.cli.webhooks import webhooks
from farm.cli.workers import workers
from farm.spec import errors

COMMANDS: list[click.Command] = [
    accounts,
    api,
    backup,
    batches,
    completion,
    dashboard,
    doctor,
    files,
    jobs,
    keeper,
    keys,
    loras,
    migrate,
    models,
    provision_garage,
    queue,
    reconcile,
    render,
    restore,
    submit,
    up,
    usage,
    webhooks,
    worker,
    workers,
]
for command in (*jobs.commands.values(), *batches.commands.values(), *files.commands.values()):
    account_option(command)
INTERRUPTED = 130
EXIT_CODES: dict[type[errors.FarmError], int] = {
    errors.InvalidRequest: 2,
    errors.RenderFailed: 3,
    errors.NotFound: 4,
    errors.Conflict: 4,
    errors.Unauthorized: 5,
    errors.Forbidden: 5,
    errors.OverBudget: 5,
    errors.Unavailable: 6,
    errors.OverLimit: 6,
}


def _exit_code(error: errors.FarmError) -> int:
    for kind, code in EXIT_CODES.items():
        if isinstance(error, kind):
            return code
    return 1


@contextmanager
def exit_on_failure() -> Iterator[None]:
    """End a command that fails with a message and an exit code, and no traceback."""
    try:
        yield
    except errors.FarmError as error:
        lines = [plain(line) for line in error.message.split("\n")]
        say("Error: " + "\n".join(lines))
        raise SystemExit(_exit_code(error)) from None
    except BrokenPipeError:
        raise  # click ends quietly.
    except OSError as error:
        cause = f"{plain(error.filename)}: {error.strerror}." if error.filename else str(error)
        raise click.ClickException(cause) from None
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
