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
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def plain(value: object) -> str:
    """Users' text must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", "" if value is None else str(value))


def say(message: str) -> None:
    click.echo(message, file=sys.stderr)  # which a progress bar replaces, to print above itself


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2, default=to_jsonable_python))


def print_line(value: Any) -> None:
    """One of JSON Lines."""
    click.echo(json.dumps(value, default=to_jsonable_python))


def report(value: Any, as_json: bool, sentence: str) -> None:
    """What a command that changes something prints."""
    if as_json:
        print_json(value)
    else:
        click.echo(plain(sentence))


def print_list(found: Sequence[T], as_json: bool, columns: Mapping[str, Callable[[T], object]], none: str) -> None:
    if as_json:
        print_json(found)
    elif found:
        print_table(list(columns), ([cell(item) for cell in columns.values()] for item in found))
    else:
        say(none)


def print_facts(facts: Mapping[str, object]) -> None:
    """Those that have a value, one to a line. Nothing is wrapped, so that links can be copied."""
    width = max(map(len, facts))
    for name, value in facts.items():
        for index, line in enumerate(value if isinstance(value, list) else [value] * (value not in (None, ""))):
            click.echo(f"{click.style(('' if index else name).ljust(width), bold=True)}  {plain(line)}")


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, length, until in [("s", 1, 100), ("min", 60, 100), ("h", 3600, 48)]:
        if (count := seconds / length) < until:
            return f"{round(count, 1 if count < 10 else None):g} {unit}"
    return f"{seconds / 86400:.0f} days"


def ago(moment: datetime | None) -> str:
    return f"{duration(max(0, round((datetime.now(UTC) - moment).total_seconds())))} ago" if moment else ""


def size(count: float) -> str:
    for unit, length in [("GB", 1e9), ("MB", 1e6), ("kB", 1e3)]:
        if count >= length:
            return f"{round(count / length, 1):g} {unit}"
    return f"{count:g} B"


def tally(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count} {status}" for status, count in counts.items() if count)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Only the last column wraps, so that ids can be copied; in a pipe none does, so that a row is a line."""
    from rich.cells import cell_len

    lines = [list(columns), *(list(map(plain, row)) for row in rows)]
    widths = [max(cell_len(line[i]) for line in lines) + 2 for i in range(len(columns) - 1)]
    room = shutil.get_terminal_size().columns - sum(widths) if sys.stdout.isatty() else 0
    for number, (*cells, last) in enumerate(lines):
        left = "".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        right = f"\n{' ' * sum(widths)}".join(textwrap.wrap(last, room)) if room >= 20 else last
        click.secho((left + right).rstrip(), bold=True if number == 0 else None)


def pairs(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, Any]:
    """KEY=VALUE options. A value is JSON if it parses as JSON, and text otherwise."""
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
