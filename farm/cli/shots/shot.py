"""Reads a shot list whole: every shot in it, or what is wrong with it and where."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from pydantic import ValidationError

from farm.cli.shots import cells, columns, names, rows
from farm.cli.shots.columns import PROMPT, Column
from farm.cli.shots.sources import file_digest, is_local, local_file, local_sources, with_members_replaced
from farm.spec import limits
from farm.spec.errors import InvalidRequest
from farm.spec.request import JobRequest, is_well_formed, param_of, sources_in, with_sources_in
from farm.spec.sources import member_named
from farm.spec.values import invalid

MOST_PROBLEMS = 20
LENGTHS = {Column("seconds"), Column("num_frames"), Column("scenes")}
"""A row that gives any of these overrules the defaults for all of them."""
SUBJECTS = {"prompt", "scenes", "inputs"}
NO_EFFECT_ON_OUTPUT = {"priority", "deadline_seconds", "metadata", "webhook", "previews", "gpus"}


@dataclass(frozen=True)
class Shot:
    place: str
    request: dict[str, Any]
    """The fields that the list gave. A local input is a Path."""
    key: str
    """Changes with whatever would change the output, but not with the shot's place in the list."""
    stem: str


def members_named(shot: Shot, names: Container[str]) -> set[str]:
    """Which of these names its inputs refer to, as `@NAME`."""
    return {name for source in sources_in(shot.request).values() if (name := member_named(str(source), names))}


def with_their_sources(wanted: Sequence[Shot], shots: Sequence[Shot]) -> list[Shot]:
    """Some of a list's shots, and those whose outputs they take, in the list's order."""
    keys_by_name = {shot.request["name"]: shot.key for shot in shots if "name" in shot.request}
    keys = {shot.key for shot in wanted}
    for shot in reversed(shots):
        if shot.key in keys:
            keys.update(keys_by_name[name] for name in members_named(shot, keys_by_name))
    return [shot for shot in shots if shot.key in keys]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def read(file: IO[bytes], path: Path, defaults: Mapping[str, Any], remark: Callable[[str], None]) -> list[Shot]:
    """Read a list. `defaults` fill what a row leaves empty. Inputs are found from the list's own folder."""
    try:
        default_cells = [(columns.require(name), value) for name, value in defaults.items()]
        default_fields = cells.fields_of(default_cells, decimal_mark=".")
    except ValueError as error:
        raise InvalidRequest(f"--set: {error}") from None
    shots: list[Shot] = []
    problems: list[str] = []
    builder = _Builder(path.parent, default_fields)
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
    text = rows.read_text(file, path, advice="In Excel, save it as 'CSV UTF-8'.")
    suffix = path.suffix.lower()
    looks_like_json = suffix != ".csv" and text.lstrip().startswith(("{", "["))
    if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
        return rows.objects(text)
    return rows.table(text, remark)


class _Builder:
    """Makes a shot of each row of one list, and keeps their keys and file names apart."""

    def __init__(self, folder: Path, defaults: dict[Column, Any]) -> None:
        self._folder = folder
        self._defaults = defaults
        self._digest_of = cache(file_digest)
        self._takes: Counter[str] = Counter()
        self._places_by_name: dict[str, str] = {}
        self._keys_by_name: dict[str, str] = {}

    def shot(self, row: rows.Row) -> Shot:
        request = self._request(row)
        key = self._key(request)
        prompt = request.get("prompt") or request.get("scenes", [{}])[0].get("prompt", "")
        stem = names.stem(request.get("name") or f"{names.slug(prompt)}-{key[:8]}")
        for name in names.numbered(stem, request.get("n", 1)):
            first_place = self._places_by_name.setdefault(name.casefold(), row.place)
            if first_place != row.place:
                raise ValueError(f"name: It would be saved as '{name}', like {first_place}. Give it another name.")
        if "name" in request:
            self._keys_by_name[request["name"]] = key
        return Shot(row.place, request, key, stem)

    def _request(self, row: rows.Row) -> dict[str, Any]:
        own = cells.fields_of(row.cells, row.decimal_mark)
        if all(column.field == "metadata" for column in own):
            raise ValueError("It has no prompt, nor any other field of a request.")
        defaults = self._defaults
        if own.keys() & LENGTHS:
            defaults = {column: value for column, value in defaults.items() if column not in LENGTHS}
        request = validated(cells.nested(defaults | own), partial(local_file, self._folder))

        # A model that takes no prompt is rare, so only a row that names its model may leave that column empty.
        needs_subject = PROMPT in dict(row.cells) and Column("model") not in own
        if needs_subject and not request.keys() & SUBJECTS:
            raise ValueError("prompt: It is empty. Fill it in, or remove the row.")
        return request

    def _key(self, request: dict[str, Any]) -> str:
        """A digest of what shapes the output. Equal rows are takes, each with a seed of its own, so it counts them."""
        shaping = {name: value for name, value in request.items() if name not in NO_EFFECT_ON_OUTPUT}
        digests = {name: self._digest_of(path) for name, path in local_sources(request).items()}
        shaping = with_members_replaced(with_sources_in({"inputs": {}} | shaping, digests), self._keys_by_name)
        content = digest(shaping)
        self._takes[content] += 1
        return digest([content, self._takes[content]])


def validated(fields: dict[str, Any], find: Callable[[str, str], Path]) -> dict[str, Any]:
    """Check the fields as the API would, and turn local inputs into paths. `find` takes a param and a source."""
    name = str(fields.get("name", ""))
    implied_format = names.format_of(name)
    if implied_format and fields.setdefault("format", implied_format) != implied_format:
        raise ValueError(f"name: '{name[:60]}' can't hold the format {fields['format']}.")
    sources = sources_in(fields) if is_well_formed(fields) else {}
    local = {
        name: find(param_of(name), source)
        for name, source in sources.items()
        if isinstance(source, str) and is_local(source)
    }
    if local:  # They have no ids until they are uploaded.
        fields = with_sources_in(fields, dict.fromkeys(local, "file_"))
    request = JobRequest.model_validate(fields).model_dump(mode="json", exclude_unset=True)
    return with_sources_in(request, local)
