"""Reads YAML as mappings, lists and text. Nothing is guessed to be a number or a boolean, so `no` and `007` stay."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import yaml  # type: ignore[import-untyped]

from farm.cli.shots.rows import Unreadable

MOST_VALUES = 200_000
"""With aliases, a short file could stand for any number."""
DEEPEST = 20
NULLS = ("", "~", "null")
ADVICE = "Line up the keys of each scene, and put a text that has a colon in it in quotes."


class Entries(dict[str, Any]):
    """A mapping that knows where it is in its file."""

    def __init__(self, line: int) -> None:
        super().__init__()
        self.place = f"line {line}"
        self.places: dict[str, str] = {}


def parse(text: str) -> Any:
    try:
        node = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        raise Unreadable(
            f"line {error.problem_mark.line + 1}", f"This is not YAML ({error.problem}). {ADVICE}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Unreadable(f"line {line}", "It has a control character. Remove it.") from None
    except RecursionError:
        raise Unreadable("line 1", "It is nested too deeply.") from None
    return _value(node, depth=0, values=count()) if node else None


def _value(node: Any, depth: int, values: Iterator[int]) -> Any:
    if depth > DEEPEST or next(values) > MOST_VALUES:
        raise Unreadable(f"line {node.start_mark.line + 1}", "It is nested too deeply, or has too many values.")
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, depth + 1, values) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _entries(node, depth, values)
    is_null = node.style is None and node.value in NULLS
    return None if is_null else node.value


def _entries(node: Any, depth: int, values: Iterator[int]) -> Entries:
    entries = Entries(node.start_mark.line + 1)
    for key_node, value_node in node.value:
        key = str(_value(key_node, depth + 1, values))
        place = f"line {key_node.start_mark.line + 1}"
        if key in entries:
            raise Unreadable(place, f"'{key[:60]}' is there twice. If a new scene begins here, put a dash before it.")
        entries[key] = _value(value_node, depth + 1, values)
        entries.places[key] = place
    if isinstance(merged := entries.get("<<"), Entries):
        del entries["<<"]
        for key in merged:
            entries.setdefault(key, merged[key])
            entries.places.setdefault(key, merged.places[key])
    return entries
