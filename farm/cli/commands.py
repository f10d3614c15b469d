"""Every command, and how one that fails ends."""

from collections.abc import Iterator
from contextlib import contextmanager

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
from farm.cli.terminal import plain, say
from farm.spec import errors

COMMANDS = [
    *(render.render, submit.submit, jobs.jobs, batches.batches, webhooks.webhooks, accounts.dashboard),
    *(models.models, loras.loras, workers.workers, queue.queue, queue.usage, accounts.keys, accounts.accounts),
    *(*roles.COMMANDS, doctor.doctor, completion.completion),
]
INTERRUPTED = 130
EXIT_CODES: dict[type[errors.FarmError], int] = {
    errors.InvalidRequest: 2,
    errors.RenderFailed: 3,
    errors.NotFound: 4,
    errors.Conflict: 4,
    errors.Unauthorized: 5,
    errors.Forbidden: 5,
    errors.Unavailable: 6,
    errors.OverLimit: 6,
}


@contextmanager
def exit_on_failure() -> Iterator[None]:
    try:
        yield
    except errors.FarmError as error:
        say("Error: " + "\n".join(map(plain, error.message.split("\n"))))
        raise SystemExit(next((code for kind, code in EXIT_CODES.items() if isinstance(error, kind)), 1)) from None
    except BrokenPipeError:
        raise  # click ends quietly
    except OSError as error:
        cause = f"{plain(error.filename)}: {error.strerror}." if error.filename else str(error)
        raise click.ClickException(cause) from None
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
