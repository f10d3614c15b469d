"""A source names a job's output as `JOB_ID`, or as `@NAME` for a member of its batch, with `/N` for output N."""

import re
from collections.abc import Container, Mapping

MEMBER = "@"
NUMBERED = re.compile(r"(?P<job>.+)/(?P<output>[0-9]{1,4})")


def split_output(source: str) -> tuple[str, int]:
    """The job that a source names, and which of its outputs."""
    numbered = NUMBERED.fullmatch(source)
    return (numbered["job"], int(numbered["output"])) if numbered else (source, 0)


def member_named(source: str, names: Container[str]) -> str | None:
    """Which of these names a source refers to, if any. A name may itself end like an output's number."""
    if not source.startswith(MEMBER):
        return None
    whole = source.removeprefix(MEMBER)
    return next((name for name in (whole, split_output(whole)[0]) if name in names), None)


def with_member_replaced(source: str, job_ids: Mapping[str, str]) -> str:
    """Put a job's id in place of `@NAME`, if `job_ids` has that name."""
    name = member_named(source, job_ids)
    return source if name is None else job_ids[name] + source.removeprefix(MEMBER + name)
