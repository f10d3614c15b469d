"""The rows of a CSV, JSON or JSON Lines file, each with the place where a person would look for it."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import IO, Any, NamedTuple

from farm.cli.shots import columns, numerals
from farm.cli.shots.columns import PROMPT, Column
from farm.spec import limits
from farm.spec.errors import InvalidRequest

DECIMAL_MARKS = {",": ".", ";": ",", "\t": None, "|": None}
"""Each separator, and the decimal mark of the spreadsheets that write it."""
HEADER_WITHIN = 50
TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt):? *", re.IGNORECASE)
NOT_BLANK = re.compile(r"\S")
CODE_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)
"""As a chat wraps its answer."""
NO_SEPARATOR = "\x1f"


class Unreadable(ValueError):
    def __init__(self, place: str, cause: object) -> None:
        super().__init__(f"{place}: {cause}")


@dataclass(frozen=True)
class Row:
    place: str
    cells: list[tuple[Column, Any]]
    decimal_mark: str | None


def read_text(file: IO[bytes], path: Path, advice: str) -> str:
    """A file's text, with plain line ends. `advice` says how to save it, if it is no text."""
    content = file.read(limits.BODY_BYTES + 1)
    if len(content) > limits.BODY_BYTES:
        raise InvalidRequest(f"{path.name} is over the limit of {limits.BODY_BYTES // 2**20} MiB. Split the list.")
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"line {line}", f"This is not UTF-8 text. {advice}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Unreadable(f"line {line}", f"It has a NUL character. {advice}")
    return text


def _records(text: str, separator: str, *, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)


class _HeaderMerit(NamedTuple):
    """How likely a row is to be the header. Earlier fields count for more."""

    has_prompt: bool
    known_headings: int
    earliness: int
    cells: int
    separator_preference: int


def _find_header(text: str) -> tuple[int, str]:
    """The index of the row, and the separator, that give the most known headings. Titles may stand above it."""
    candidates: dict[_HeaderMerit, tuple[int, str]] = {}
    for rank, separator in enumerate(DECIMAL_MARKS):
        with suppress(csv.Error):  # It is reported with its row, when the file is read in earnest.
            for index, cells in enumerate(islice(_records(text, separator, strict=False), HEADER_WITHIN)):
                known = {columns.find(cell) for cell in cells if len(cell) < 200} - {None}
                if not known:
                    continue
                merit = _HeaderMerit(PROMPT in known, len(known), -index, len(cells), -rank)
                # With one column a spreadsheet writes no separator, and may leave a prompt's commas unquoted.
                candidates[merit] = (index, separator if len(cells) > 1 else NO_SEPARATOR)
    if not candidates:
        raise Unreadable("row 1", "There is no header. Begin with a row that names the columns: prompt,seconds,name")
    return candidates[max(candidates)]


def _header(cells: list[str], place: str) -> list[Column | None]:
    try:
        header = [columns.require(cell) if cell.strip() else None for cell in cells]
    except ValueError as error:
        raise Unreadable(place, error) from None
    seen = set()
    for column in filter(None, header):
        if column in seen:
            raise Unreadable(place, f"Two columns mean {column.label}. Remove one.")
        seen.add(column)
    return header


def _is_blank_or_a_rule(filled: list[str]) -> bool:
    return not "".join(filled).strip("-=_ ")


def _is_a_total(filled: list[str]) -> bool:
    label, *figures = filled
    return bool(TOTAL.fullmatch(label) and figures and all(map(numerals.is_number, figures)))


def table(text: str, remark: Callable[[str], None]) -> Iterator[Row]:
    """Yield the shots of a CSV file. `remark` is told of each row that has text but is no shot."""
    header_index, separator = _find_header(text)
    header: list[Column | None] = []
    headings: list[str] = []
    index = -1
    try:
        for index, cells in enumerate(_records(text, separator, strict=True)):
            place = f"row {index + 1}"
            filled = [cell.strip() for cell in cells if cell.strip()]
            if index == header_index:
                header = _header(cells, place)
                headings = filled
            elif _is_blank_or_a_rule(filled) or filled == headings:  # Lists that were joined repeat their header.
                continue
            elif index < header_index:
                remark(f"Skipped {place}, above the header: {filled[0][:60]}")
            elif cells[0].lstrip().startswith(("# ", "```")):
                remark(f"Skipped {place}, a comment: {cells[0][:60]}")
            elif _is_a_total(filled):
                remark(f"Skipped {place}, which adds up the others.")
            else:
                yield Row(place, list(_cells(header, cells, place, separator)), DECIMAL_MARKS.get(separator))
    except csv.Error as error:
        advice = 'Put quotes around the whole cell, and write each quote inside it twice ("").'
        raise Unreadable(f"row {index + 2}", f"A quote is misplaced or never closed ({error}). {advice}") from None


def _cells(header: list[Column | None], cells: list[str], place: str, separator: str) -> Iterator[tuple[Column, str]]:
    for number, (column, cell) in enumerate(zip_longest(header, cells), 1):
        if column:
            yield column, cell
        elif cell and cell.strip():
            advice = f"Name the column or, if it is part of a text with {separator!r} in it, put that text in quotes."
            raise Unreadable(place, f"'{cell.strip()[:40]}' is in column {number}, which has no heading. {advice}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"The key '{key[:60]}' is there twice.")
        found[key] = value
    return found


def json_values(text: str) -> Iterator[tuple[int, Any]]:
    """One JSON value after another, with its line. A JSON file has one; JSON Lines have many."""
    text = CODE_FENCE.sub("", text)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line = 1
    end = 0
    while found := NOT_BLANK.search(text, end):
        start = found.start()
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            advice = "JSON has double quotes, no comments, and no comma after the last item."
            raise Unreadable(f"line {error.lineno}", f"{error.msg} at column {error.colno}. {advice}") from None
        except (ValueError, RecursionError) as error:
            raise Unreadable(f"from line {line}", error) from None
        yield line, value
        line += text.count("\n", start, end)


def objects(text: str) -> Iterator[Row]:
    """Yield the shots of a JSON or JSON Lines file."""
    for line, value in json_values(text):
        if isinstance(value, dict) and value.keys() in ({"jobs"}, {"shots"}):
            [value] = value.values()
        listed = isinstance(value, list)
        for number, item in enumerate(value if listed else [value], 1):
            place = f"item {number}" if listed else f"line {line}"
            if not isinstance(item, dict):
                raise Unreadable(place, 'A shot must be an object, such as {"prompt": "a red circle"}.')
            try:
                cells = [(columns.require(key), cell) for key, cell in item.items()]
            except ValueError as error:
                raise Unreadable(place, error) from None
            yield Row(place, cells, decimal_mark=".")
