"""Reads and tidies the Hub's cache on this machine. Nothing here uses the network."""

import re
import time
import uuid
from contextlib import suppress
from pathlib import Path

import filelock
import psutil
from huggingface_hub import constants, get_cached_repo_tree
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from farm.spec.errors import FarmError
from farm_worker.runners.sources.selection import Selection

PARTIAL = ".incomplete"
PARTIAL_QUIET_SECONDS = 60
"""Some network file systems grant every lock, so a partial file must also have lain this long to count as left."""


def root() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser()


def repository_folder(repository: str) -> Path:
    return root() / f"models--{repository.replace('/', '--')}"


def snapshot_folder(repository: str, commit: str) -> Path:
    return repository_folder(repository) / "snapshots" / commit


def is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", revision) is not None


def find(repository: str, revision: str, selection: Selection) -> Path | None:
    """The revision's folder, if it has all the files that are needed. A branch is taken as it was last seen."""
    try:
        commit = revision if is_commit(revision) else _ref(repository, revision).read_text().strip()
        folder = snapshot_folder(repository, commit)
        selection.check(folder)
    except (FileNotFoundError, FarmError):
        return None
    needed = selection.choose(_known_paths(repository, commit), folder)
    return folder if all((folder / path).is_file() for path in needed) else None


def record_ref(repository: str, revision: str, commit: str) -> None:
    """Note which commit a branch or a tag stands for, in the way of huggingface_hub."""
    ref = _ref(repository, revision)
    if revision == commit or (ref.is_file() and ref.read_text() == commit):
        return
    ref.parent.mkdir(parents=True, exist_ok=True)
    draft = ref.with_name(f".{uuid.uuid4().hex}")
    draft.write_text(commit)
    draft.replace(ref)


def partial_bytes(repository: str) -> int:
    total = 0
    for path in repository_folder(repository).glob(f"blobs/*{PARTIAL}"):
        with suppress(FileNotFoundError):  # it has just been finished, and renamed
            total += path.stat().st_size
    return total


def remove_partial_files_of(process_id: int) -> None:
    """Remove what a process that is about to be killed has half downloaded. No download is ever resumed."""
    with suppress(psutil.Error):
        for file in psutil.Process(process_id).open_files():
            if file.path.endswith(PARTIAL):
                Path(file.path).unlink(missing_ok=True)


def remove_left_partial_files() -> None:
    """Remove what killed downloads have left. A live one holds its file's lock, whichever program runs it."""
    for path in root().glob(f"models--*/blobs/*{PARTIAL}"):
        etag = path.name.partition(".")[0]
        lock = root() / ".locks" / path.parents[1].name / f"{etag}.lock"
        with suppress(OSError, NotImplementedError):  # it is locked, gone or read-only, or there are no locks here
            if time.time() - path.stat().st_mtime > PARTIAL_QUIET_SECONDS:
                with filelock.FileLock(lock, blocking=False, mode=0o664):
                    path.unlink()


def _ref(repository: str, revision: str) -> Path:
    return repository_folder(repository) / "refs" / revision


def _known_paths(repository: str, commit: str) -> list[str]:
    """The commit's paths. Empty if the cache was filled without a listing, as by an older huggingface_hub."""
    try:
        return [file.path for file in get_cached_repo_tree(repository, revision=commit)]
    except CachedRepoTreeNotFoundError:
        return []
