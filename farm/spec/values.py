"""Base classes and field types that keep unstorable or unbounded values out of the farm."""

import json
import math
import secrets
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from farm.spec import limits
from farm.spec.errors import InvalidRequest, suggest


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
            for name in data.keys() - cls.model_fields.keys():
                raise refusal(ascii(name)[1:-1][:100], f"There is no such field. {suggest(name, cls.model_fields)}")
        return data


def refusal(field: str, message: str) -> PydanticCustomError:
    """What a model's validator raises to blame one of its fields."""
    return PydanticCustomError("refused", "{why}", {"field": field, "why": message})


def refused(param: str, message: str) -> InvalidRequest:
    return InvalidRequest(f"{param}: {message}", param)


def invalid(error: ValidationError) -> InvalidRequest:
    """The first of pydantic's complaints. It never repeats the value, which may be huge or secret."""
    first = error.errors(include_input=False)[0]
    path = [*first["loc"], *filter(None, [first.get("ctx", {}).get("field")])]
    param = ".".join(str(part)[:100] for part in path if part != "[key]") or None
    message = "Expected a JSON object." if first["type"] == "model_type" else first["msg"].removeprefix("Value error, ")
    return InvalidRequest(f"{param}: {message}" if param else message, param)


def storable(text: str) -> str:
    if "\x00" in text:
        raise ValueError("Text can't hold a NUL character.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("Text can't hold half of a surrogate pair.") from None
    return text


def _check_json(value: Any, depth: int) -> None:
    if depth > limits.NESTING:
        raise ValueError(f"Nest at most {limits.NESTING} levels deep.")
    if isinstance(value, str):
        storable(value)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError("Numbers must be finite.")
    elif isinstance(value, int) and abs(value) >= 2**64:
        raise ValueError("Whole numbers must fit in 64 bits.")
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_json(item, depth + 1)


def _free_form(value: dict[str, Any]) -> dict[str, Any]:
    with suppress(RecursionError):  # the next check words it
        if len(json.dumps(value, ensure_ascii=False).encode(errors="replace")) > limits.FREE_FORM_BYTES:
            raise ValueError(f"The limit is {limits.FREE_FORM_BYTES} bytes of JSON.")
    _check_json(value, 0)
    return value


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


Prompt = Annotated[str, Field(max_length=limits.PROMPT_CHARACTERS), AfterValidator(storable)]
Label = Annotated[str, Field(min_length=1, max_length=200), AfterValidator(storable)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100)]
FreeForm = Annotated[dict[str, Any], AfterValidator(_free_form)]
