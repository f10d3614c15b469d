"""Reads a storyboard's file as rows: one for the film's own fields, and one for each scene."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farm.cli.shots import cells, columns, rows
from farm.cli.shots.columns import GROUPS, Column
from farm.cli.shots.rows import Row, Unreadable
from farm.cli.storyboard import document, typing_slips
from farm.cli.storyboard.document import Entries
from farm.spec import limits

FILE_NAME = re.compile(r".+\.(?P<kind>ya?ml|jsonl?|csv)(\.txt)?", re.IGNORECASE)
"""Notepad adds the `.txt`."""
LISTS = ("scenes", "shots")
FINISHING = ("smooth", "upscale")
"""Options of `farm render` that a storyboard may give. They are no fields of a request."""
TEXTS = ("prompt", "negative_prompt", "name")
DECIMAL_MARK = "."
"""YAML's own, so that `2.375` isn't taken for thousands. `2,5` is still understood."""


@dataclass(frozen=True)
class Sheet:
    film: list[Row]
    """Each of the film's own fields, in a row of its own so that it has a place."""
    scenes: list[Row]
    cuts: bool
    """Whether a scene is a cut unless it says otherwise."""
    finishing: dict[str, Any] = field(default_factory=dict)


def read(path: Path, remark: Callable[[str], None]) -> Sheet:
    named = FILE_NAME.fullmatch(path.name)
    kind = named["kind"].lower() if named else "yaml"
    text = _text_of(path)
    if kind == "csv":
        return Sheet([], list(rows.table(text, remark)), cuts=True)
    if kind == "jsonl":
        return Sheet([], list(rows.objects(text)), cuts=True)
    if kind == "json":
        return _sheet(_parse_json(text))
    return _sheet(document.parse(typing_slips.mended(text, _is_key, _holds_text)))


def _text_of(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(limits.BODY_BYTES + 1)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes it
        with suppress(UnicodeDecodeError):
            content = content.decode("utf-16").encode()
    return rows.read_text(io.BytesIO(content), path, advice="Save it as UTF-8.")


def _parse_json(text: str) -> Any:
    values = [value for _, value in rows.json_values(text)]
    return values[0] if len(values) == 1 else values


def _is_key(key: str) -> bool:
    return key.casefold() in (*LISTS, *FINISHING) or columns.find(key) is not None


def _holds_text(key: str) -> bool:
    column = columns.find(key)
    if column is None:
        return False
    return column.field in TEXTS or (column.field in ("inputs", "metadata") and column.member is not None)


def _sheet(content: Any) -> Sheet:
    if isinstance(content, list):
        return Sheet([], _scene_rows(content), cuts=True)
    keys = [key for key in content if key.casefold() in (*LISTS, "jobs")] if isinstance(content, dict) else []
    if len(keys) != 1 or not isinstance(content[keys[0]], list):
        raise Unreadable("line 1", "It needs one list, under `scenes:` or `shots:`, with a dash before each item.")
    [list_key] = keys
    film = []
    finishing = {}
    for key, value in content.items():
        if key.casefold() == "smooth":
            finishing["smooth"] = _frame_rate(value, _place(content, key))
        elif key.casefold() == "upscale":
            finishing["upscale"] = value
        elif key != list_key:
            film.append(_row({key: value}, _place(content, key)))
    return Sheet(film, _scene_rows(content[list_key]), cuts=list_key.casefold() != "scenes", finishing=finishing)


def _frame_rate(value: Any, place: str) -> Any:
    """Read it as a shot list's `fps` is read."""
    fps = Column("fps")
    try:
        return cells.fields_of([(fps, value)], DECIMAL_MARK).get(fps)
    except ValueError:
        raise Unreadable(place, "smooth: Give the frame rate to reach, such as 32.") from None


def _place(content: dict[str, Any], key: str) -> str:
    return content.places[key] if isinstance(content, Entries) else "at the top"


def _scene_rows(items: list[Any]) -> list[Row]:
    found = []
    for number, item in enumerate(items, 1):
        place = f"scene {number} ({item.place})" if isinstance(item, Entries) else f"scene {number}"
        if isinstance(item, dict):
            found.append(_row(item, place))
        elif item is not None:  # a dash with nothing after it is nothing
            raise Unreadable(place, "A scene needs `prompt:` and `seconds:`.")
    return found


def _row(entries: dict[str, Any], place: str) -> Row:
    try:
        return Row(place, [cell for key, value in entries.items() for cell in _cells(key, value)], DECIMAL_MARK)
    except ValueError as error:
        raise Unreadable(place, error) from None


def _cells(key: str, value: Any) -> Iterator[tuple[Column, Any]]:
    """A key's value as the cells of a shot list would hold it."""
    column = columns.require(key)
    if isinstance(value, Entries) and column.field in GROUPS and not column.member:
        for member, item in value.items():
            yield from _cells(f"{column.field}.{member}", item)
    elif isinstance(value, list) and column.field == "loras":
        yield column, [cells.lora(use) if isinstance(use, str) else use for use in value]
    elif isinstance(value, list) and column.field == "params":
        yield column, [cells.argument(item, ".") if isinstance(item, str) else item for item in value]
    else:
        yield column, value
