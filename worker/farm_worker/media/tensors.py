"""Checks safetensors files on the scratch disk, by their headers."""

from functools import partial
from pathlib import Path

from farm.server.storage import safetensors

SIGNATURE_BYTES = 9


def is_safetensors(path: Path) -> bool:
    return safetensors.begins_one(_read_start(path, SIGNATURE_BYTES))


def require_whole(path: Path, param: str) -> None:
    """Refuse `param` unless the file is a whole safetensors file."""
    safetensors.tensor_names(param, path.stat().st_size, partial(_read_start, path))


def _read_start(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)
