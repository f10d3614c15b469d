"""Brings uploaded models and LoRAs from the bucket to this machine's cache, for the engine to read."""

import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from farm.server.jobs import artifacts
from farm.server.jobs.lease import Lease, hold
from farm.server.models import loras
from farm.server.services import Services
from farm.server.storage import bundles
from farm.server.storage.bucket import Check, carry_on
from farm.server.storage.bundles import Bundle, WeightsPiece
from farm.spec.card import Card
from farm.spec.model_config import UPLOADED, ModelConfig
from farm.spec.request import JobRequest
from farm.spec.weights import CHECKPOINT_SUFFIXES, INDEXES
from farm_worker.protocol import LoraFile
from farm_worker.supervisor.weights.cache import Download, WeightsCache

STREAMS = 8

_models: dict[str, ExitStack] = {}
"""This process's locks on the models that its engine may still read."""


def fetch_model(services: Services, config: ModelConfig) -> Path | None:
    """An uploaded model's folder, or its first expert's file. It stays until `keep_only` leaves it out."""
    if not config.source.startswith(UPLOADED):
        return None
    held = ExitStack()
    folder = held.enter_context(_borrow(services, config.source.removeprefix(UPLOADED), carry_on))
    _release(config.name)
    _models[config.name] = held
    if any((folder / index).exists() for index in INDEXES):
        return folder
    files = sorted(path for path in folder.rglob("*") if path.suffix in CHECKPOINT_SUFFIXES and path.is_file())
    is_one_file = list(folder.iterdir()) == files[:1]
    if config.options.runner and not is_one_file:
        return folder
    low_noise = config.options.low_noise
    return next((file for file in files if str(file.relative_to(folder)) != low_noise), files[0])


def keep_only(names: Collection[str]) -> None:
    """Let the other models make room for newer weights."""
    for name in set(_models) - set(names):
        _release(name)


def _release(model: str) -> None:
    if held := _models.pop(model, None):
        held.close()


@contextmanager
def lora_files(
    services: Services, lease: Lease, request: JobRequest, card: Card, check: Check = carry_on
) -> Iterator[tuple[LoraFile, ...]]:
    """The files that a job was submitted with. They stay on the disk until this ends."""
    if not request.loras:
        yield ()
        return
    with services.db.begin() as tx:
        hold(tx, lease)
        bound = artifacts.of(tx, lease.job_id, ["lora"])
        pinned = loras.pinned_bundles(tx)
    files = []
    with ExitStack() as held:
        for use, artifact in zip(request.loras, bound, strict=True):
            loras.check_fit(artifact.facts, artifact.position, card)
            bundle = artifact.facts["bundle"]
            folder = held.enter_context(_borrow(services, bundle, check))
            for expert in artifact.facts["experts"] or [None]:
                path = folder / loras.file_name(expert)
                identity = loras.identity(bundle, expert)
                files.append(LoraFile(path, identity, use.name, use.scale, expert, pinned=bundle in pinned))
        yield tuple(files)


def _borrow(services: Services, sha256: str, check: Check) -> AbstractContextManager[Path]:
    def plan_download() -> Download:
        bundle = bundles.read(services.db, services.bucket, sha256)
        with services.db.read() as tx:
            pinned = loras.pinned_bundles(tx)
        sizes = {path: bundle.size_of(path) for path in bundle.files}
        return Download(sizes, partial(_download, services, bundle, check), pinned)

    cache = WeightsCache(services.settings.weights_dir, int(services.settings.weights_cache_gb * 1e9))
    return cache.borrow(sha256, plan_download)


def _download(services: Services, bundle: Bundle, check: Check, folder: Path) -> None:
    def copy(path: str, offset: int, piece: WeightsPiece) -> None:
        with (folder / path).open("r+b") as file:
            file.seek(offset)
            for chunk in bundles.read_piece(services.db, services.bucket, piece):
                check()
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())  # it is never hashed again, so a power cut must not leave zeros in it

    places = []
    for path, pieces in bundle.files.items():
        offset = 0
        for piece in pieces:
            places.append((path, offset, piece))
            offset += piece.bytes
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(lambda place: copy(*place), places))
