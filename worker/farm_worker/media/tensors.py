"""Checks and measures safetensors files on the scratch disk, by their headers."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from farm.server.storage import safetensors
from farm.spec.sizes import Size


def latent_size(path: Path) -> Size | None:
    """The width and height of a picture's latents, unless they are packed into a row of tokens."""
    with suppress(SafetensorError), safe_open(path, "numpy") as file:
        shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118 - it is no dict
        return next(((shape[-1], shape[-2]) for shape in shapes if len(shape) >= 4 and all(shape)), None)
    return None


def require_whole(path: Path, param: str) -> None:
    """Refuse `param` unless the file is a whole safetensors file."""
    safetensors.tensor_names(param, path.stat().st_size, partial(_read_start, path))


def _read_start(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)
