"""Gets a model's files onto this machine, and names their revision."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusers.loaders.single_file_utils import fetch_diffusers_config
from safetensors.torch import load_file

from farm.models import presets
from farm.spec.errors import SetupError
from farm.spec.model_config import UPLOADED, ModelConfig
from farm.spec.weights import INDEXES
from farm_worker.protocol import Downloading, Sender
from farm_worker.runners.sources import hub

REMEMBER_FROM_BYTES = 2**26
FP8_SCALES = (".scale_weight", ".weight_scale")


@dataclass(frozen=True)
class Snapshot:
    parts: Path | str
    """The folder with the index and the parts' configs. For a single file it may be a Hub id."""
    index: dict[str, Any]
    revision: str
    size: int
    file: Path | None = None


def fetch(entry: ModelConfig, local: Path | None, send: Sender) -> Snapshot:
    """A Hub model stays on the commit that its card names, so that every worker has the same weights."""

    def progress(done: int, total: int) -> None:
        send(Downloading(entry.name, done, total))

    source, wanted = entry.source, entry.card.revision if entry.card else entry.options.revision
    if local:
        path, revision = local, source.removeprefix(UPLOADED)[:40]
    elif source == presets.DEMO_SOURCE or source.startswith("/"):
        path = presets.DEMO_FOLDER if source == presets.DEMO_SOURCE else Path(source)
        if not path.exists():
            raise SetupError("Its files are not on this worker. Mount them at the same path, or add it with --upload.")
        revision = _digest(path) if path.is_dir() else _hash(path)[:40]
    elif source.endswith(".safetensors"):
        owner, repository, name = source.split("/", 2)
        path, revision = hub.download_file(f"{owner}/{repository}", name, wanted, progress)
    else:
        path = hub.download_folder(source, wanted, entry.options.variant, progress)
        revision = path.name
    if path.is_dir():
        size = sum(file.stat().st_size for file in path.rglob("*.safetensors"))
        return Snapshot(path, _index(path, entry.options.pipeline), revision, size)
    checkpoint = load_file(path)
    if any(name.endswith(FP8_SCALES) for name in checkpoint):
        raise SetupError("It holds scaled FP8 weights, whose scales diffusers would drop. Use the 16-bit file.")
    config = entry.options.config or fetch_diffusers_config(checkpoint)["pretrained_model_name_or_path"]
    parts = Path(config) if config.startswith("/") else config
    folder = parts if isinstance(parts, Path) else hub.download_file(parts, hub.INDEX, None, progress)[0].parent
    return Snapshot(parts, _index(folder, None), revision, path.stat().st_size, path)


def _index(folder: Path, pipeline: str | None) -> dict[str, Any]:
    for name in INDEXES[::-1] if "Modular" in (pipeline or "") else INDEXES:
        if (folder / name).is_file():
            return dict(json.loads((folder / name).read_bytes()))
    raise SetupError(f"The model's folder has no {' or '.join(INDEXES)}, so it is not a diffusers pipeline.")


def _digest(folder: Path) -> str:
    """Of the contents, so that copies on two machines agree, and weights edited in place don't."""
    walk = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    files = sorted(path for path in walk if path.suffix in (".safetensors", ".json", ".model", ".txt"))
    with ThreadPoolExecutor() as pool:
        lines = [
            f"{path.relative_to(folder)} {digest}" for path, digest in zip(files, pool.map(_hash, files), strict=True)
        ]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:40]


def _hash(path: Path) -> str:
    """A large file's hash is remembered for as long as the file system says that it is untouched."""
    stat = path.stat()
    identity = f"{path.resolve()} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "diffusion-farm/hashes"
    memo = cache / hashlib.sha256(identity.encode()).hexdigest()
    with suppress(OSError):
        if len(known := memo.read_text()) == 64:
            return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if stat.st_size >= REMEMBER_FROM_BYTES:
        with suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest)
    return digest
