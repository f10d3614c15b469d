"""Brings uploaded models and LoRAs from the bucket to this machine's shelf, for the engine to read."""

import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path

from farm.server.jobs import artifacts
from farm.server.jobs.lease import Lease, hold
from farm.server.models import loras
from farm.server.services import Services
from farm.server.storage import bundles
from farm.server.storage.bundles import Bundle, Piece
from farm.spec.card import Card
from farm.spec.model_config import UPLOADED, ModelConfig
from farm.spec.request import JobRequest
from farm.spec.weights import INDEXES
from farm_worker.protocol import LoraFile
from farm_worker.supervisor.weights.cache import Delivery, WeightsCache

STREAMS = 8

_models: dict[str, ExitStack] = {}
"""This process's locks on the models that its engine may still read."""


def fetch_model(services: Services, entry: ModelConfig) -> Path | None:
    """An uploaded model's folder, or its one file. It stays until `keep_only` leaves it out."""
    if not entry.source.startswith(UPLOADED):
        return None
    held = ExitStack()
    folder = held.enter_context(_borrow(services, entry.source.removeprefix(UPLOADED)))
    with _models.pop(entry.name, ExitStack()):
        _models[entry.name] = held
    return folder if any((folder / index).exists() for index in INDEXES) else next(folder.rglob("*.safetensors"))


def keep_only(names: Collection[str]) -> None:
    """The other models may now make room for newer weights."""
    for name in set(_models) - set(names):
        _models.pop(name, ExitStack()).close()


@contextmanager
def lora_files(services: Services, lease: Lease, request: JobRequest, card: Card) -> Iterator[tuple[LoraFile, ...]]:
    """The files that a job was submitted with."""
    if not request.loras:
        yield ()
        return
    with services.db.begin() as tx:
        hold(tx, lease)
        bound, pinned = artifacts.of(tx, lease.job_id, ["lora"]), loras.pinned_bundles(tx)
    files = []
    with ExitStack() as held:
        for use, artifact in zip(request.loras, bound, strict=True):
            loras.check_fit(artifact.facts, artifact.position, card)
            bundle = artifact.facts["bundle"]
            folder = held.enter_context(_borrow(services, bundle))
            for expert in artifact.facts["experts"] or [None]:
                path, identity = folder / loras.file_name(expert), loras.identity(bundle, expert)
                files.append(LoraFile(path, identity, use.name, use.scale, expert, bundle in pinned))
        yield tuple(files)


def _borrow(services: Services, sha256: str) -> AbstractContextManager[Path]:
    def order() -> Delivery:
        bundle = bundles.read(services.db, services.bucket, sha256)
        sizes = {path: sum(piece.bytes for piece in pieces) for path, pieces in bundle.files.items()}
        with services.db.begin() as tx:
            return Delivery(sizes, partial(_download, services, bundle), loras.pinned_bundles(tx))

    settings = services.settings
    return WeightsCache(settings.weights_dir, int(settings.weights_cache_gb * 1e9)).borrow(sha256, order)


def _download(services: Services, bundle: Bundle, folder: Path) -> None:
    def copy(place: tuple[str, int, Piece]) -> None:
        path, offset, piece = place
        with (folder / path).open("r+b") as file:
            file.seek(offset)
            file.writelines(bundles.verified(services.db, services.bucket, piece))
            file.flush()
            os.fsync(file.fileno())  # it is never checked again, so a power cut must not leave zeros in it

    places = [
        (path, end - piece.bytes, piece)
        for path, pieces in bundle.files.items()
        for piece, end in zip(pieces, accumulate(piece.bytes for piece in pieces), strict=True)
    ]
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(copy, places))
