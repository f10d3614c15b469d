"""Mends what people and word processors do to YAML, where only one thing can be meant. Each line stays where it is."""

import json
import re
from collections.abc import Callable
from itertools import pairwise

ENTRY = re.compile(
    r"""(?P<bullet>[-\u2013\u2014\u2022] [ \t\u00a0]*)?
        (?P<key>[A-Za-z][\w .-]*?) [ \t\u00a0]* : [ \t\u00a0]* (?P<value>.*)""",
    re.VERBOSE,
)
CURLY_QUOTED = re.compile(r"[\u201c\u201e\u2018](?P<text>[^\u201c\u201d]*)[\u201d\u201c\u2019]")
QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^']|'')*')""")
BLOCK_START = re.compile(r"(&\w+ +)?[|>][-+\d]*")
ALIAS_OR_ANCHOR = re.compile(r"\*\w+$|&\w+ ")
COMMENT = re.compile(r"(^|\s+)#(\s.*)?$")
"""A # that a space follows. In `take #2` it is text."""
MISREAD = re.compile(r""":(\s|$)|\s#|^[]\[{}*&!%@`"'#,|>]""")
"""What YAML would not take as plain text."""
TAB_WIDTH = 4


def mended(text: str, is_key: Callable[[str], bool], holds_text: Callable[[str], bool]) -> str:
    """Return the text as plain YAML. Past their indentation, only lines that begin with a known key are changed."""
    lines = []
    block_indent = None
    for line, next_line in pairwise([*text.split("\n"), ""]):
        indent, rest = _split_indent(line)
        in_block = block_indent is not None and (len(indent) > block_indent or not rest)
        if in_block:
            lines.append(indent + rest)
            continue
        block_indent = None
        entry = ENTRY.fullmatch(rest)
        if rest.startswith("```"):  # as a chat wraps its answer
            rest = ""
        elif entry and is_key(entry["key"]):
            bullet = _plain_bullet(indent, entry["bullet"])
            value = entry["value"]
            if BLOCK_START.fullmatch(COMMENT.sub("", value)):
                block_indent = len(indent + bullet)
            elif holds_text(entry["key"]):
                value = _as_text(value)
            has_one_line = block_indent is None and COMMENT.sub("", value) != ""
            if bullet and has_one_line and _is_key_one_tab_deeper(next_line, indent, is_key):
                bullet = _plain_bullet(indent, "-\t")  # which lines this key up with the next
            rest = f"{bullet}{entry['key']}: {value}"
        lines.append(indent + rest)
    return "\n".join(lines)


def _split_indent(line: str) -> tuple[str, str]:
    """A line's indentation as plain spaces, and the rest of it."""
    rest = line.lstrip(" \t\u00a0")
    indent = line.removesuffix(rest).replace("\u00a0", " ").expandtabs(TAB_WIDTH)
    return indent, rest.rstrip()


def _is_key_one_tab_deeper(line: str, dash_indent: str, is_key: Callable[[str], bool]) -> bool:
    """Whether a line has a key under a dash, as it is typed by someone who indents with tabs alone."""
    indent, rest = _split_indent(line)
    entry = ENTRY.fullmatch(rest)
    if entry is None or entry["bullet"] or not is_key(entry["key"]):
        return False
    return line.startswith("\t") and indent == f"{dash_indent}\t".expandtabs(TAB_WIDTH)


def _plain_bullet(indent: str, typed: str | None) -> str:
    """A dash and spaces, which leave the key in the column where it was typed."""
    if typed is None:
        return ""
    width = len((indent + typed).expandtabs(TAB_WIDTH)) - len(indent)
    return "-".ljust(max(2, width))


def _as_text(value: str) -> str:
    """Quote a prompt or a path that YAML would refuse, cut short or change."""
    quoted = QUOTED.match(value)
    if quoted and not COMMENT.sub("", value[quoted.end() :]):
        is_windows_path = re.fullmatch(r'"[^"]*\\[^"]*\.\w{3,4}"', quoted[0])
        return quoted[0].replace("\\", "/") if is_windows_path else value
    goes_on_below = value.startswith(('"', "'")) and not quoted
    if goes_on_below or ALIAS_OR_ANCHOR.match(value):
        return value
    text = COMMENT.sub("", value)
    if curly := CURLY_QUOTED.fullmatch(text):
        return json.dumps(curly["text"], ensure_ascii=False)
    return json.dumps(text, ensure_ascii=False) if MISREAD.search(text) else value
