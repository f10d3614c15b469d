"""Reads a shot list whole: every shot in it, or what is wrong with it and where."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from pydantic import ValidationError

from farm.cli.shots import cells, columns, names, rows
from farm.cli.shots.columns import Column
from farm.spec import limits
from farm.spec.errors import InvalidRequest
from farm.spec.request import JobRequest
from farm.spec.values import invalid

MOST_PROBLEMS = 20
LENGTHS: set[Column] = {("seconds", None), ("num_frames", None), ("scenes", None)}
SUBJECTS = {"prompt", "scenes", "inputs"}
NO_EFFECT_ON_OUTPUT = {"priority", "deadline_seconds", "metadata", "webhook", "previews"}


@dataclass(frozen=True)
class Shot:
    place: str
    request: dict[str, Any]
    """The fields that the list gave. A local input is a Path."""
    key: str
    """Changes with whatever would change the output, but not with the shot's place in the list."""
    stem: str


def is_local(source: str) -> bool:
    return not re.match(r"https?://|data:|(file|job)_[0-9a-f]+$", source)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read(file: IO[bytes], path: Path, defaults: Mapping[str, Any], remark: Callable[[str], None]) -> list[Shot]:
    """`defaults` fill what a row leaves empty. Inputs are found from the list's own folder."""
    try:
        usual = cells.fields_of([(columns.require(name), value) for name, value in defaults.items()], ".")
    except ValueError as error:
        raise InvalidRequest(f"--set: {error}") from None
    shots: list[Shot] = []
    problems: list[str] = []
    builder = _Builder(path.parent, usual)
    try:
        for row in _rows(file, path, remark):
            if len(shots) == limits.BATCH_JOBS:
                raise rows.Unreadable(row.place, f"The limit is {limits.BATCH_JOBS} shots. Split the list.")
            try:
                shots.append(builder.shot(row))
            except ValueError as error:
                cause = invalid(error).message if isinstance(error, ValidationError) else error
                problems.append(f"{row.place}: {cause}")
            if len(problems) == MOST_PROBLEMS:
                raise rows.Unreadable(f"after {row.place}", "The rest was not checked.")
    except rows.Unreadable as error:
        problems.append(str(error))
    if problems or not shots:
        listed = [f"{path.name}, {problem}" for problem in problems] or [f"{path.name} has no shots in it."]
        raise InvalidRequest("\n".join([*listed, "Nothing was submitted."]))
    return shots


def _rows(file: IO[bytes], path: Path, remark: Callable[[str], None]) -> Iterator[rows.Row]:
    content = file.read(limits.BODY_BYTES + 1)
    if len(content) > limits.BODY_BYTES:
        raise InvalidRequest(f"{path.name} is over the limit of {limits.BODY_BYTES // 2**20} MiB. Split the list.")
    try:
        text = content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise rows.Unreadable(f"line {line}", "This is not UTF-8 text. In Excel, save it as 'CSV UTF-8'.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise rows.Unreadable(f"line {line}", "It has a NUL character. In Excel, save it as 'CSV UTF-8'.")
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".csv" and text.lstrip().startswith(("{", "["))):
        return rows.objects(text)
    return rows.table(text, remark)


class _Builder:
    def __init__(self, folder: Path, usual: dict[Column, Any]) -> None:
        self._folder, self._usual, self._digest_of = folder, usual, cache(file_digest)
        self._repeats: Counter[str] = Counter()
        self._taken: dict[str, str] = {}

    def shot(self, row: rows.Row) -> Shot:
        own = cells.fields_of(row.cells, row.point)
        if all(field == "metadata" for field, _ in own):
            raise ValueError("It has no prompt, nor any other field of a request.")
        overruled = LENGTHS if own.keys() & LENGTHS else set()
        request = self._checked(cells.nested({k: v for k, v in self._usual.items() if k not in overruled} | own))
        # A model that takes no prompt is rare, so only a row that names its model may leave that column empty.
        if (("prompt", None) in dict(row.cells) and ("model", None) not in own) and not request.keys() & SUBJECTS:
            raise ValueError("prompt: It is empty. Fill it in, or remove the row.")

        essence = {name: value for name, value in request.items() if name not in NO_EFFECT_ON_OUTPUT}
        sources = request.get("inputs", {})
        essence["inputs"] = {name: self._digest_of(s) if isinstance(s, Path) else s for name, s in sources.items()}
        self._repeats[same := digest(essence)] += 1  # equal rows are takes, each with a seed of its own
        key = digest([same, self._repeats[same]])

        prompt = request.get("prompt") or request.get("scenes", [{}])[0].get("prompt", "")
        stem = names.stem(request.get("name") or f"{names.slug(prompt)}-{key[:8]}")
        for each in names.numbered(stem, request.get("n", 1)):
            if (first := self._taken.setdefault(each.casefold(), row.place)) != row.place:
                raise ValueError(f"name: It would be saved as '{each}', like {first}. Give it another name.")
        return Shot(row.place, request, key, stem)

    def _checked(self, fields: dict[str, Any]) -> dict[str, Any]:
        implied = names.format_of(name := str(fields.get("name", "")))
        if implied and fields.setdefault("format", implied) != implied:
            raise ValueError(f"name: '{name[:60]}' can't hold the format {fields['format']}.")
        inputs = fields.get("inputs", {})
        local = {n: self._file(n, s) for n, s in inputs.items() if isinstance(s, str) and is_local(s)}
        stand_ins = {"inputs": inputs | dict.fromkeys(local, "file_")} if inputs else {}
        request = JobRequest.model_validate(fields | stand_ins).model_dump(mode="json", exclude_unset=True)
        return request | ({"inputs": request["inputs"] | local} if local else {})

    def _file(self, name: str, source: str) -> Path:
        path = self._folder / source.replace("\\", "/")
        try:
            if not path.is_file():
                raise ValueError(f"inputs.{name}: There is no file '{path}'. Give a file, a URL or a job id.")
            if path.stat().st_size > limits.FILE_BYTES:
                raise ValueError(f"inputs.{name}: '{path}' is over the limit of {limits.FILE_BYTES} bytes.")
            self._digest_of(path)
        except OSError as error:
            raise ValueError(f"inputs.{name}: Can't read '{str(path)[:200]}': {error.strerror}.") from None
        return path
