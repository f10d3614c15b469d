"""The client's calls for models and LoRAs, and the upload of their files piece by piece."""

import hashlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from farm.client.session import Location, Session, route
from farm.spec.card import Model
from farm.spec.errors import InvalidRequest
from farm.spec.values import Input, invalid
from farm.spec.weights import INDEXES, MODEL_SUFFIXES, PIECE_BYTES, Lora, NewLora, UploadedModel

Meter = Callable[[int, int], None]
"""Is told the bytes that are done, and the bytes in all."""
STAND_IN = ["0" * 64]


def _check(kind: type[Input], **fields: Any) -> None:
    """Before gigabytes are sent."""
    try:
        kind(**fields)
    except ValidationError as error:
        raise invalid(error) from None


def _check_safetensors(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] != b"{" or int.from_bytes(start[:8], "little") + 8 > path.stat().st_size:
        why = "It is only a Git LFS pointer: run `git lfs pull`." if start == b"version h" else "Convert it to one."
        raise InvalidRequest(f"'{path}' is not a safetensors file. {why}")


def _model_files(source: Path) -> dict[str, Path]:
    if not source.is_dir():
        return {source.name: source}
    found, indexed = {}, any((source / index).is_file() for index in INDEXES)
    for parent, folders, names in os.walk(source, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in names if name.endswith(MODEL_SUFFIXES) and name[0] != "."):
            # Beside an index, a checkpoint at the top is a second copy of the weights.
            if not (indexed and path.parent == source and path.suffix == ".safetensors"):
                found[path.relative_to(source).as_posix()] = path
    return found


def _piece(path: Path, offset: int) -> tuple[bytes, str]:
    with path.open("rb") as file:
        file.seek(offset)
        content = file.read(PIECE_BYTES)
    return content, hashlib.sha256(content).hexdigest()


class WeightCalls(Session):
    async def models(self) -> list[Model]:
        return await self._list(Model, "/v1/models")

    async def add_model(self, /, name: str, source: str, **options: Any) -> Model:
        """`source` is a Hub id, or a path that every worker can read."""
        return Model(**await self._post("/v1/models", {"name": name, "source": source, "options": options}))

    async def upload_model(
        self, /, name: str, source: Location, *, meter: Meter | None = None, **options: Any
    ) -> Model:
        """Puts a local folder or checkpoint in the farm's bucket. Pieces that are there already aren't sent."""
        files = _model_files(Path(source))
        _check(UploadedModel, name=name, files=dict.fromkeys(files, STAND_IN), options=options)
        body = {"name": name, "files": await self._upload_pieces(files, meter), "options": options}
        return Model(**await self._post("/v1/models/uploaded", body))

    async def reload_model(self, name: str, revision: str | None = None) -> Model:
        """Workers take its weights afresh, with no restart."""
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
        """From one local file, or from `high` and `low` for a model with two experts."""
        files = {role: Path(path) for role, path in {"file": file, "high": high, "low": low}.items() if path}
        facts = {"name": name, "about": about, "pinned": pinned}
        _check(NewLora, **facts, **dict.fromkeys(files, STAND_IN))
        for path in files.values():
            _check_safetensors(path)
        return Lora(**await self._post("/v1/loras", facts | await self._upload_pieces(files, meter)))

    async def pin_lora(self, name: str) -> Lora:
        """A worker that has used it never drops it."""
        return Lora(**await self._post(route("/v1/loras/{}/pin", name)))

    async def unpin_lora(self, name: str) -> Lora:
        return Lora(**await self._post(route("/v1/loras/{}/unpin", name)))

    async def remove_lora(self, name: str) -> None:
        """Jobs that were submitted with it keep it."""
        await self.request("DELETE", route("/v1/loras/{}", name))

    async def _upload_pieces(self, files: Mapping[str, Path], meter: Meter | None) -> dict[str, list[str]]:
        for path in (path for path in files.values() if path.suffix == ".safetensors"):
            _check_safetensors(path)
        sizes = {name: path.stat().st_size for name, path in files.items()}
        cuts = [(name, offset) for name, size in sizes.items() for offset in range(0, size, PIECE_BYTES)]
        done: list[int] = []

        async def send(cut: tuple[str, int]) -> str:
            content, sha256 = await self._wire.offload(partial(_piece, files[cut[0]], cut[1]))
            if (await self._post("/v1/weights/missing", {"pieces": [sha256]}))["missing"]:
                await self.request("PUT", f"/v1/weights/{sha256}", content=content, timeout=600)
            done.append(len(content))
            if meter:
                meter(sum(done), sum(sizes.values()))
            return sha256

        pieces: dict[str, list[str]] = {name: [] for name in files}
        for (name, _), sha256 in zip(cuts, await self._wire.map(send, cuts), strict=True):
            pieces[name].append(sha256)
        return pieces
