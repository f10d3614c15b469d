"""The inputs that a list names: local files, and other shots' outputs as `@NAME`."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farm.spec import limits
from farm.spec.request import sources_in, with_sources_in
from farm.spec.sources import with_member_replaced


def is_local(source: str) -> bool:
    return not re.match(r"https?://|data:|@|file_[0-9a-f]+$|job_[0-9a-f]+(/[0-9]+)?$", source)


def local_sources(request: Mapping[str, Any]) -> dict[str, Path]:
    return {name: source for name, source in sources_in(request).items() if isinstance(source, Path)}


def with_members_replaced(request: dict[str, Any], by_name: Mapping[str, str]) -> dict[str, Any]:
    """A request in which each `@NAME` that `by_name` has is replaced."""
    texts = {name: source for name, source in sources_in(request).items() if isinstance(source, str)}
    return with_sources_in(request, {name: with_member_replaced(text, by_name) for name, text in texts.items()})


def local_file(folder: Path, param: str, source: str) -> Path:
    """Find a file that a list names, from the list's folder. A ValueError says why it can't be uploaded."""
    path = folder / source.replace("\\", "/")
    try:
        if not path.is_file():
            raise ValueError(f"{param}: There is no file '{path}'. Give a file, a URL or a job id.")
        if path.stat().st_size > limits.FILE_BYTES:
            raise ValueError(f"{param}: '{path}' is over the limit of {limits.FILE_BYTES} bytes.")
        path.open("rb").close()
    except OSError as error:
        raise ValueError(f"{param}: Can't read '{str(path)[:200]}': {error.strerror}.") from None
    return path


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
