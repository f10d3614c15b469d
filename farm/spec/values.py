"""Base classes and field types that keep unstorable or unbounded values out of the farm."""

import json
import math
import secrets
import unicodedata
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from farm.spec import limits
from farm.spec.errors import InvalidRequest, suggest

INVISIBLE_CATEGORIES = {"Zs", "Zl", "Zp", "Cc", "Cf"}
"""Unicode's separators, control characters and format characters."""


class Value(BaseModel):
    """What the farm says. A reader ignores fields that a newer farm added."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Input(Value):
    """What a user says. An unknown field is refused, with the nearest name."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = cls.model_fields
            for name in data:
                if name not in known:
                    raise refusal(printable(name), f"There is no such field. {suggest(name, known)}")
        return data


def printable(name: str) -> str:
    """A name that a user gave, made short and safe to repeat in an error."""
    return ascii(name[:100])[1:-1][:100]


def refusal(field: str, message: str) -> PydanticCustomError:
    """What a model's validator raises to blame one of its fields."""
    return PydanticCustomError("refused", "{why}", {"field": field, "why": message})


def refused(param: str, message: str) -> InvalidRequest:
    return InvalidRequest(f"{param}: {message}", param)


def invalid(error: ValidationError) -> InvalidRequest:
    """The first of pydantic's complaints. It never repeats the value, which may be huge or secret."""
    first = error.errors(include_input=False)[0]
    path = [part for part in first["loc"] if part != "[key]"]
    if blamed_field := first.get("ctx", {}).get("field"):
        path.append(blamed_field)
    message = first["msg"].removeprefix("Value error, ")
    if first["type"] == "model_type":
        message = "Expected a JSON object."
    param = ".".join(str(part)[:100] for part in path)
    return refused(param, message) if param else InvalidRequest(message)


def storable(text: str) -> str:
    if "\x00" in text:
        raise ValueError("Text can't hold a NUL character.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("Text can't hold half of a surrogate pair.") from None
    return text


def is_blank(text: str) -> bool:
    """Whether it has nothing but white space and invisible characters."""
    if text[:1].isalnum():
        return False
    return all(unicodedata.category(character) in INVISIBLE_CATEGORIES for character in set(text))


def _check_scalar(value: Any) -> None:
    if isinstance(value, str):
        storable(value)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError("Numbers must be finite.")
    elif isinstance(value, int) and abs(value) >= 2**64:
        raise ValueError("Whole numbers must fit in 64 bits.")


def _walk(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield a JSON value, and every key and value inside it."""
    if depth > limits.NESTING:
        raise ValueError(f"Nest at most {limits.NESTING} levels deep.")
    yield value
    if isinstance(value, dict):
        for item in chain(value, value.values()):
            yield from _walk(item, depth + 1)
    elif isinstance(value, list):
        for item in value:
            yield from _walk(item, depth + 1)


def _free_form(value: dict[str, Any]) -> dict[str, Any]:
    too_large = f"The limit is {limits.FREE_FORM_BYTES} bytes of JSON."
    for count, item in enumerate(_walk(value)):
        if count > limits.FREE_FORM_BYTES:  # each takes a byte at least, so the rest needn't be read
            raise ValueError(too_large)
        _check_scalar(item)
    if len(json.dumps(value, ensure_ascii=False).encode()) > limits.FREE_FORM_BYTES:
        raise ValueError(too_large)
    return value


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


Prompt = Annotated[str, Field(max_length=limits.PROMPT_CHARACTERS), AfterValidator(storable)]
Label = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(storable)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)]
FreeForm = Annotated[dict[str, Any], AfterValidator(_free_form)]
