"""The parts of a request outside its body."""

import re
from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field

from farm.spec.job import Status
from farm.spec.values import Input, Label, storable

LONGEST_WAIT = 600
WAIT = re.compile(r'(?:^|,)\s*wait\s*=\s*"?([0-9]{1,20})', re.IGNORECASE)
Text = Annotated[str, AfterValidator(storable)]


def wait_seconds(prefer: str) -> int:
    """How long a Prefer header asks to wait."""
    found = WAIT.search(prefer)
    return min(int(found[1]), LONGEST_WAIT) if found else 0


class Param(BaseModel):
    @classmethod
    @cache
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        """flask-openapi asks for the schema of a header or query model on every request."""
        return super().model_json_schema(*args, **kwargs)


class ById(BaseModel):
    id: Text


class ByName(BaseModel):
    name: Text


class PreferWait(Param):
    prefer: str = Field(
        "", alias="Prefer", description=f"wait=N holds the reply until the end, {LONGEST_WAIT} s at most."
    )

    @property
    def waits(self) -> bool:
        return bool(WAIT.search(self.prefer))

    @property
    def seconds(self) -> int:
        return wait_seconds(self.prefer)


class Once(Param):
    idempotency_key: Label | None = Field(None, alias="Idempotency-Key", description="Makes a repeat harmless.")


class Submission(Once, PreferWait):
    pass


class ForAccount(Input, Param):
    account: Label | None = Field(None, description="For an admin: the account to act for.")


class WhichOutput(ForAccount):
    index: int = Field(0, ge=0, description="Which of `n` outputs.")


class Paging(ForAccount):
    after: Label | None = Field(None, description="The `last_id` of the page before.")
    limit: int = Field(20, ge=1, le=1000)


class JobFilter(Paging):
    status: Status | None = None
    model: Label | None = None
    batch: Label | None = None
    q: Text = Field("", max_length=200, description="Words that its name or prompts must all have.")
