"""Which part of a request a column's heading, or a key in JSON, stands for."""

import re
from functools import lru_cache

from farm.spec.errors import suggest
from farm.spec.request import JobRequest

Column = tuple[str, str | None]
"""A request's field, and the member of it where it has members."""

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
NOTES = ("id", "shot", "scene", "take", "note", "notes", "comment", "comments", "remark", "remarks")
KNOWN: dict[str, Column] = {
    **{name: (name, None) for name in [*JobRequest.model_fields, "size"]},
    **{alias: (name, None) for alias, name in FIELD_ALIASES.items()},
    **{name: ("inputs", name) for name in ("image", "mask_image", "last_image", "video", "audio")},
    **{name: ("metadata", name) for name in NOTES},
}


def _squeezed(heading: str) -> str:
    return re.sub(r"[\s_-]+", "", heading).casefold()


BY_SPELLING = {_squeezed(name): column for name, column in KNOWN.items()}


@lru_cache(4096)
def find(heading: str) -> Column | None:
    """Case, spaces, hyphens and underscores don't count, except in the user's own metadata keys."""
    group, dot, member = (part.strip() for part in heading.partition("."))
    if dot and member and (group := group.casefold()) in GROUPS:
        return group, member if group == "metadata" else re.sub(r"[\s-]+", "_", member).lower()
    return BY_SPELLING.get(_squeezed(heading))


def require(heading: str) -> Column:
    if column := find(heading):
        return column
    shown = heading.strip()[:60]
    hint = suggest(shown.casefold(), KNOWN)
    raise ValueError(
        f"There is no field '{shown}'. {hint + ' ' if hint.startswith('Did') else ''}"
        f"To keep it with the job, call it 'metadata.{shown}'; for an argument of the pipeline, 'params.{shown}'."
    )


def label(column: Column) -> str:
    return ".".join(filter(None, column))
