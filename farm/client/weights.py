"""The client's calls for models and LoRAs, and the upload of their files piece by piece."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from farm.client.session import Location, Session, route
from farm.spec.card import Model
from farm.spec.errors import InvalidRequest
from farm.spec.values import Input, invalid
from farm.spec.weights import GGUF_MAGIC, INDEXES, MODEL_SUFFIXES, PIECE_BYTES, Lora, NewLora, UploadedModel

Meter = Callable[[int, int], None]
"""Is told the bytes that are done, and the bytes in all."""
PLACEHOLDER_PIECES = ["0" * 64]
"""Stands for a file's hashes, so that a request can be checked before the file is read."""
PIECE_SECONDS = 600


def _check(kind: type[Input], **fields: Any) -> None:
    """Refuse what the API would, before gigabytes are sent."""
    try:
        kind(**fields)
    except ValidationError as error:
        raise invalid(error) from None


def _check_safetensors(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(9)
    header_bytes = int.from_bytes(start[:8], "little")
    if start[8:] == b"{" and 8 + header_bytes <= path.stat().st_size:
        return
    is_lfs_pointer = start == b"version h"
    remedy = "It is only a Git LFS pointer: run `git lfs pull`." if is_lfs_pointer else "Convert it to one."
    raise InvalidRequest(f"'{path}' is not a safetensors file. {remedy}")


def _check_gguf(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise InvalidRequest(f"'{path}' is not a GGUF file. Download it again.")


def _model_files(source: Path) -> dict[str, Path]:
    """The files to upload, by their paths within the model."""
    if not source.is_dir():
        return {source.name: source}
    has_index = any((source / index).is_file() for index in INDEXES)
    found = {}
    for parent, folders, names in os.walk(source, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            path = Path(parent, name)
            if name.startswith(".") or not name.endswith(MODEL_SUFFIXES):
                continue
            if has_index and path.parent == source and path.suffix == ".safetensors":
                continue  # Beside an index, a checkpoint at the top is a second copy of the weights.
            found[path.relative_to(source).as_posix()] = path
    return found


@dataclass(frozen=True)
class _Piece:
    file_name: str
    path: Path
    offset: int

    def read(self) -> tuple[bytes, str]:
        """Its bytes and their hash."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            content = file.read(PIECE_BYTES)
        return content, hashlib.sha256(content).hexdigest()


class WeightCalls(Session):
    async def models(self) -> list[Model]:
        return await self._list(Model, "/v1/models")

    async def add_model(self, /, name: str, source: str, **options: Any) -> Model:
        """Add or replace a model. `source` is a Hub id, or a path that every worker can read."""
        body = {"name": name, "source": source, "options": options}
        return Model(**await self._post("/v1/models", body))

    async def upload_model(
        self, /, name: str, source: Location, *, meter: Meter | None = None, **options: Any
    ) -> Model:
        """Put a local folder or checkpoint in the farm's bucket. Pieces that are there already aren't sent.

        If the option `low_noise` is a local file, it goes too.
        """
        files = _model_files(Path(source))
        low_noise = options.get("low_noise")
        if isinstance(low_noise, str | os.PathLike) and Path(low_noise).is_file():
            options["low_noise"] = f"low_noise/{Path(low_noise).name}"  # the two may have one name
            files[options["low_noise"]] = Path(low_noise)
        _check(UploadedModel, name=name, files=dict.fromkeys(files, PLACEHOLDER_PIECES), options=options)
        body = {"name": name, "files": await self._upload_pieces(files, meter), "options": options}
        return Model(**await self._post("/v1/models/uploaded", body))

    async def reload_model(self, name: str, revision: str | None = None) -> Model:
        """Have workers take a model's weights afresh, with no restart."""
        return Model(**await self._post(route("/v1/models/{}/reload", name), {"revision": revision}))

    async def remove_model(self, name: str) -> None:
        await self.request("DELETE", route("/v1/models/{}", name))

    async def loras(self) -> list[Lora]:
        return await self._list(Lora, "/v1/loras")

    async def add_lora(
        self,
        name: str,
        file: Location | None = None,
        *,
        high: Location | None = None,
        low: Location | None = None,
        about: str | None = None,
        pinned: bool = False,
        meter: Meter | None = None,
    ) -> Lora:
        """Upload a LoRA from one local file, or from `high` and `low` for a model with two experts."""
        given = {"file": file, "high": high, "low": low}
        files = {role: Path(path) for role, path in given.items() if path}
        facts = {"name": name, "about": about, "pinned": pinned}
        _check(NewLora, **facts, **dict.fromkeys(files, PLACEHOLDER_PIECES))
        for path in files.values():
            _check_safetensors(path)
        hashes = await self._upload_pieces(files, meter)
        return Lora(**await self._post("/v1/loras", facts | hashes))

    async def pin_lora(self, name: str) -> Lora:
        """Have each worker keep a LoRA once it has used it."""
        return Lora(**await self._post(route("/v1/loras/{}/pin", name)))

    async def unpin_lora(self, name: str) -> Lora:
        return Lora(**await self._post(route("/v1/loras/{}/unpin", name)))

    async def remove_lora(self, name: str) -> None:
        """Remove a LoRA. Jobs that were submitted with it keep it."""
        await self.request("DELETE", route("/v1/loras/{}", name))

    async def _upload_pieces(self, files: Mapping[str, Path], meter: Meter | None) -> dict[str, list[str]]:
        """Send the pieces that the farm lacks. Returns the hashes of each file's pieces, in order."""
        pieces = []
        total_bytes = 0
        for name, path in files.items():
            if path.suffix == ".safetensors":
                _check_safetensors(path)
            elif path.suffix == ".gguf":
                _check_gguf(path)
            size = path.stat().st_size
            total_bytes += size
            pieces += [_Piece(name, path, offset) for offset in range(0, size, PIECE_BYTES)]
        sizes_done: list[int] = []  # A list, since several threads may add to it.

        async def send(piece: _Piece) -> str:
            content, sha256 = await self._transport.offload(piece.read)
            reply = await self._post("/v1/weights/missing", {"pieces": [sha256]})
            if reply["missing"]:
                await self.request("PUT", f"/v1/weights/{sha256}", content=content, timeout=PIECE_SECONDS)
            sizes_done.append(len(content))
            if meter:
                meter(sum(sizes_done), total_bytes)
            return sha256

        hashes: dict[str, list[str]] = {name: [] for name in files}
        for piece, sha256 in zip(pieces, await self._transport.map(send, pieces), strict=True):
            hashes[piece.file_name].append(sha256)
        return hashes
