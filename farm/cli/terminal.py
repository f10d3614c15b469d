"""What commands print, and the options that they share. Results go to standard output, remarks to standard error."""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import click
from pydantic_core import to_jsonable_python

T = TypeVar("T")
NARROWEST_WRAP = 20
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def plain(value: object) -> str:
    """A value as text with no control characters, since users' text must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", "" if value is None else str(value))


def say(message: str) -> None:
    """Print a remark. A progress bar replaces `sys.stderr`, so that remarks appear above it."""
    click.echo(message, file=sys.stderr)


def say_plainly(message: str) -> None:
    """Print a remark that has a user's text in it."""
    say(plain(message))


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, default=to_jsonable_python))


def print_line(value: Any) -> None:
    """Print one line of JSON Lines."""
    click.echo(json.dumps(value, default=to_jsonable_python))


def report(value: Any, as_json: bool, sentence: str) -> None:
    """Print the outcome of a command that changes something."""
    if as_json:
        print_json(value)
    else:
        click.echo(plain(sentence))


def print_list(found: Sequence[T], as_json: bool, columns: Mapping[str, Callable[[T], object]], if_empty: str) -> None:
    """Print a table. `columns` maps each heading to the function that gives its cell."""
    if as_json:
        print_json(found)
    elif found:
        print_table(list(columns), ([cell(item) for cell in columns.values()] for item in found))
    else:
        say(if_empty)


def print_facts(facts: Mapping[str, object]) -> None:
    """Print the facts that have a value. A list takes several lines. Nothing is wrapped, so links can be copied."""
    width = max(map(len, facts))
    for name, value in facts.items():
        if value in (None, ""):
            continue
        lines = value if isinstance(value, list) else [value]
        for index, line in enumerate(lines):
            label = name if index == 0 else ""
            click.echo(f"{click.style(label.ljust(width), bold=True)}  {plain(line)}")


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, unit_seconds, most in [("s", 1, 100), ("min", 60, 100), ("h", 3600, 48)]:
        count = seconds / unit_seconds
        if count < most:
            digits = 1 if count < 10 else 0
            return f"{round(count, digits):g} {unit}"
    return f"{seconds / 86400:.0f} days"


def ago(moment: datetime | None) -> str:
    if moment is None:
        return ""
    seconds = round((datetime.now(UTC) - moment).total_seconds())
    return f"{duration(max(0, seconds))} ago"


def local_time(moment: datetime | None) -> str:
    return "" if moment is None else f"{moment.astimezone():%Y-%m-%d %H:%M}"


def size(count: float) -> str:
    for unit, length in [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)]:
        if count >= length:
            return f"{round(count / length, 1):g} {unit}"
    return f"{count:g} B"


def tally(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count} {status}" for status, count in counts.items() if count)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print rows in columns. Only the last wraps, so that ids can be copied. In a pipe, each row is one line."""
    from rich.cells import cell_len

    lines = [list(columns), *(list(map(plain, row)) for row in rows)]
    widths = [max(cell_len(line[i]) for line in lines) + 2 for i in range(len(columns) - 1)]
    indent = " " * sum(widths)
    room = shutil.get_terminal_size().columns - len(indent) if sys.stdout.isatty() else 0
    for number, (*cells, last) in enumerate(lines):
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        if room >= NARROWEST_WRAP:
            last = f"\n{indent}".join(textwrap.wrap(last, room))
        line = "".join([*padded, last]).rstrip()
        click.echo(click.style(line, bold=True) if number == 0 else line)


def pairs(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, Any]:
    """Parse KEY=VALUE options. A value is JSON if it parses as JSON, and text otherwise."""
    parsed = {}
    for pair in given:
        key, equals, value = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"'{pair}' is not KEY=VALUE.")
        try:
            parsed[key] = json.loads(value, parse_constant=str)
        except ValueError:
            parsed[key] = value
    return parsed
