"""Which part of a request a column's heading, or a key in JSON, stands for."""

import re
from functools import lru_cache
from typing import NamedTuple

from farm.spec.errors import suggest
from farm.spec.request import JobRequest


class Column(NamedTuple):
    field: str
    """Of a request."""
    member: str | None = None
    """For a field that has members: `image` of `inputs`."""

    @property
    def label(self) -> str:
        return f"{self.field}.{self.member}" if self.member else self.field


PROMPT = Column("prompt")
GROUPS = {"inputs", "params", "metadata", "webhook"}
FIELD_ALIASES = {
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "cfg": "guidance_scale",
    "frames": "num_frames",
    "duration": "seconds",
    "negative": "negative_prompt",
    "lora": "loras",
    "filename": "name",
}
NOTES = ("id", "shot", "scene", "take", "note", "notes", "comment", "comments", "remark", "remarks", "title")
KNOWN: dict[str, Column] = {
    **{name: Column(name) for name in [*JobRequest.model_fields, "size", "cut", "rejoin"]},
    **{alias: Column(name) for alias, name in FIELD_ALIASES.items()},
    **{name: Column("inputs", name) for name in ("image", "mask_image", "last_image", "video", "audio", "soundtrack")},
    "music": Column("inputs", "soundtrack"),
    **{name: Column("metadata", name) for name in NOTES},
}


def _squeezed(heading: str) -> str:
    return re.sub(r"[\s_-]+", "", heading).casefold()


BY_SPELLING = {_squeezed(name): column for name, column in KNOWN.items()}


@lru_cache(4096)
def find(heading: str) -> Column | None:
    """The column that a heading means. Case, spaces, hyphens and underscores count only in metadata keys."""
    group, _, member = heading.partition(".")
    group = group.strip().casefold()
    member = member.strip()
    if not member or group not in GROUPS:
        return BY_SPELLING.get(_squeezed(heading))
    if group == "metadata":
        return Column(group, member)
    return Column(group, re.sub(r"[\s-]+", "_", member).lower())


def require(heading: str) -> Column:
    """Like `find`, but an unknown heading raises ValueError with advice."""
    if column := find(heading):
        return column
    shown = heading.strip()[:60]
    sentences = [f"There is no field '{shown}'."]
    hint = suggest(shown.casefold(), KNOWN)
    if hint.startswith("Did you mean"):  # Otherwise it lists every heading, which is too long.
        sentences.append(hint)
    sentences.append(
        f"To keep it with the job, call it 'metadata.{shown}'; for an argument of the pipeline, 'params.{shown}'."
    )
    raise ValueError(" ".join(sentences))
