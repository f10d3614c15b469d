"""Names local files by their contents, so that copies on two machines agree, and weights edited in place don't."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

REMEMBER_FROM_BYTES = 2**26
HASHED_SUFFIXES = (".safetensors", ".json", ".model", ".txt")
REVISION_LENGTH = 40


def revision_of(path: Path) -> str:
    digest = _hash_folder(path) if path.is_dir() else _hash_file(path)
    return digest[:REVISION_LENGTH]


def remembered(topic: str, file: Path, compute: Callable[[], str]) -> str:
    """A fact about a file. A large file's is kept for as long as the file system says that it is untouched."""
    stat = file.stat()
    if stat.st_size < REMEMBER_FROM_BYTES:
        return compute()
    identity = f"{file.resolve()} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "diffusion-farm" / topic
    memo = cache / hashlib.sha256(identity.encode()).hexdigest()
    with suppress(OSError):
        if known := memo.read_text():
            return known
    fact = compute()
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        draft = memo.with_suffix(f".{os.getpid()}")
        draft.write_text(fact)
        draft.replace(memo)
    return fact


def _hash_folder(folder: Path) -> str:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    files = sorted(path for path in paths if path.suffix in HASHED_SUFFIXES)
    with ThreadPoolExecutor() as pool:
        digests = list(pool.map(_hash_file, files))
    lines = [f"{file.relative_to(folder)} {digest}" for file, digest in zip(files, digests, strict=True)]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _hash_file(path: Path) -> str:
    def compute() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    return remembered("hashes", path, compute)
