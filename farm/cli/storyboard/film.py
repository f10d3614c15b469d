"""Makes one request of a storyboard, or of a shot list whose rows are its shots."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from farm.cli.shots import cells, shot
from farm.cli.shots.columns import Column
from farm.cli.shots.rows import Row, Unreadable
from farm.cli.shots.sources import local_file
from farm.cli.storyboard import reading
from farm.spec.errors import InvalidRequest, NotFound
from farm.spec.request import SCENE_PICTURES, SOUNDTRACK, Scene
from farm.spec.values import invalid

SCENE_FIELDS = {Column("inputs", name) if name in SCENE_PICTURES else Column(name): name for name in Scene.model_fields}
LABELS = ("name", "metadata")
"""In a scene they are notes for its writer."""
ABOUT_A_SCENE = re.compile(r"scenes\.(?P<index>\d+)[.:] ?(?P<cause>.*)", re.DOTALL)

Fields = dict[Column, Any]


@dataclass(frozen=True)
class Film:
    path: Path
    request: dict[str, Any]
    """The fields that the file gave, and any `smooth` and `upscale`. A local picture or sound is a Path."""
    places: list[str]
    """Where each scene is in the file."""

    @contextmanager
    def naming_the_scene(self) -> Iterator[None]:
        """Turn the API's `scenes.3.image: …` into `story.yaml, scene 4 (line 12): image: …`."""
        try:
            yield
        except (InvalidRequest, NotFound) as error:
            raise type(error)(_located(self.path, self.places, error.message), error.param, code=error.code) from None


def is_storyboard(argument: str) -> bool:
    """Whether what stands for a prompt names such a file. One word that ends like one does, even if it is missing."""
    if not reading.FILE_NAME.fullmatch(argument):
        return False
    exists = os.path.isfile(argument)  # noqa: PTH113 - Path.is_file raises if a prompt is too long for a name
    return exists or not re.search(r"\s", argument)


def read_film(path: Path, remark: Callable[[str], None]) -> Film:
    """Read a storyboard. Pictures and sound are found from the file's own folder."""
    places: list[str] = []
    try:
        sheet = reading.read(path, remark)
        if not sheet.scenes:
            raise InvalidRequest(f"{path.name} has no scenes in it.")
        places = [row.place for row in sheet.scenes]
        request = shot.validated(_request(sheet), partial(local_file, path.parent))
    except Unreadable as error:
        raise InvalidRequest(f"{path.name}, {error}") from None
    except ValueError as error:
        cause = invalid(error).message if isinstance(error, ValidationError) else str(error)
        raise InvalidRequest(_located(path, places, cause)) from None
    except OSError as error:
        raise InvalidRequest(f"Can't read the storyboard '{path}': {error.strerror}.") from None
    return Film(path, request | sheet.finishing, places)


def _located(path: Path, places: Sequence[str], message: str) -> str:
    if blamed := ABOUT_A_SCENE.match(message):
        return f"{path.name}, {places[int(blamed['index'])]}: {blamed['cause']}"
    return f"{path.name}: {message}"


def _request(sheet: reading.Sheet) -> dict[str, Any]:
    film: Fields = {}
    for row in sheet.film:
        film |= _fields(row)
    scenes = [_fields(row) for row in sheet.scenes]
    first_places: dict[Column, str] = {}
    for row, fields in zip(sheet.scenes, scenes, strict=True):
        for column in fields:
            first_places.setdefault(column, row.place)
    for column, place in first_places.items():
        if column not in SCENE_FIELDS and column.field not in LABELS:
            film[column] = _shared_value(column, film, scenes, place)
    return cells.nested(film) | {"scenes": [_scene(fields, cuts=sheet.cuts) for fields in scenes]}


def _fields(row: Row) -> Fields:
    try:
        return cells.fields_of(row.cells, row.decimal_mark)
    except ValueError as error:
        raise Unreadable(row.place, error) from None


def _shared_value(column: Column, film: Fields, scenes: Sequence[Fields], place: str) -> Any:
    """The film's value of a field that its scenes give. They must agree, but a soundtrack need be in only one."""
    values = [fields.get(column, film.get(column)) for fields in scenes]
    if column == Column("inputs", SOUNDTRACK):
        values = [value for value in values if value is not None]
    if any(value != film.get(column, values[0]) for value in values):
        raise Unreadable(place, f"{column.label}: A film has one for all of its scenes. Give each the same, or none.")
    return values[0]


def _scene(fields: Fields, *, cuts: bool) -> dict[str, Any]:
    scene = {name: fields[column] for column, name in SCENE_FIELDS.items() if column in fields}
    return {"cut": cuts} | scene
