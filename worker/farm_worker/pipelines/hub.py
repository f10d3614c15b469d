"""Downloads from the Hugging Face Hub, after checking the disk, and tells how far it has come."""

import re
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from diffusers import DiffusionPipeline
from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from farm.spec.errors import SetupError
from farm.spec.weights import INDEXES
from farm_worker.engine import faults

INDEX, MODULAR_INDEX = INDEXES
SMALL_FILES = (".json", ".txt", ".model", ".jinja")
Progress = Callable[[int, int], None]


def download_file(repository: str, name: str, revision: str | None, progress: Progress) -> tuple[Path, str]:
    """The file, and its commit."""
    with _watched(repository, _listing(repository, revision).get(name, 0), progress):
        path = Path(hf_hub_download(repository, name, revision=revision))
    return path, path.parents[name.count("/")].name


def download_folder(repository: str, revision: str | None, variant: str | None, progress: Progress) -> Path:
    """The folder is named for its commit."""
    files = needed(_listing(repository, revision), variant)
    with _watched(repository, sum(files.values()), progress):
        if MODULAR_INDEX not in files or INDEX in files:
            try:
                return Path(
                    DiffusionPipeline.download(repository, revision=revision, variant=variant, use_safetensors=True)
                )
            except EntryNotFoundError:
                if files:
                    raise
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(files) or MODULAR_INDEX))


def needed(sizes: dict[str, int], variant: str | None) -> dict[str, int]:
    """Of a repository's files: the small ones, and each part's weights in one variant.

    Weights beside the index are a copy in another tool's format, unless there are no others.
    """
    weights: dict[tuple[str, str | None], dict[str, int]] = {}
    for name, size in sizes.items():
        if found := re.fullmatch(r"[^.]*?(?:\.([^.-]+))?(?:-\d+-of-\d+)?\.safetensors", PurePosixPath(name).name):
            weights.setdefault((name.rpartition("/")[0], found[1]), {})[name] = size
    files = {name: size for name, size in sizes.items() if name.endswith(SMALL_FILES)}
    for folder in {folder for folder, _ in weights if folder} or {""}:
        files |= weights.get((folder, variant)) or weights.get((folder, None), {})
    return files


def _listing(repository: str, revision: str | None) -> dict[str, int]:
    """Empty if the Hub can't say. What is cached may be enough, and if not, the download gives the cause."""
    with suppress(Exception):
        found = HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=10).siblings
        return {file.rfilename: file.size or 0 for file in found or []}
    return {}


def _explained(error: BaseException, repository: str) -> SetupError:
    """Diffusers buries the Hub's own answer under a guess about the network."""
    while not isinstance(error, HfHubHTTPError) and (deeper := error.__cause__):
        error = deeper
    if isinstance(error, GatedRepoError):
        return SetupError(f"{repository} is gated. Accept its terms on the Hub, and give workers HF_TOKEN.")
    if isinstance(error, RepositoryNotFoundError):
        return SetupError(f"The Hub has no {repository}. Check the name; if it is private, give workers HF_TOKEN.")
    return SetupError(f"{repository} could not be downloaded. {faults.describe(error)}")


@contextmanager
def _watched(repository: str, total: int, progress: Progress) -> Iterator[None]:
    (cache := Path(constants.HF_HUB_CACHE)).mkdir(parents=True, exist_ok=True)
    blobs, done = cache / f"models--{repository.replace('/', '--')}" / "blobs", threading.Event()

    def held() -> int:
        with suppress(FileNotFoundError):  # a finished file has just been renamed
            return sum(path.stat().st_size for path in blobs.iterdir())
        return 0

    def watch() -> None:
        while not done.wait(0.25):
            if now := held():
                progress(now, max(now, total))  # a mirror may give no sizes

    if (missing := total - held()) > (free := shutil.disk_usage(cache).free):
        raise SetupError(
            f"It needs {missing / 1e9:.1f} GB more, and the Hub cache's disk has {free / 1e9:.1f} GB free. "
            "Make room, or point HF_HOME at a larger disk."
        )
    watcher = threading.Thread(target=watch, name="download")
    watcher.start()
    try:
        yield
    except (OSError, HfHubHTTPError) as error:
        raise _explained(error, repository) from error
    finally:
        done.set()
        watcher.join()
