"""Downloads from the Hugging Face Hub, after checking the disk, and tells how far it has come."""

import re
import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from diffusers import DiffusionPipeline
from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.hf_api import RepoSibling

from farm.models.presets import FOLDER_OPTIONS
from farm.spec.errors import SetupError
from farm.spec.weights import INDEXES
from farm_worker.calls import faults

INDEX, MODULAR_INDEX = INDEXES
SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
ANSWERS = {
    errors.GatedRepoError: "{} is gated. Accept its terms on the Hub, and give workers HF_TOKEN.",
    errors.RepositoryNotFoundError: "The Hub has no {}. Check the name; if it is private, give workers HF_TOKEN.",
    errors.RevisionNotFoundError: "{} has no such revision. Name another with `farm models reload --revision`.",
    errors.RemoteEntryNotFoundError: "{} has no such file, or is not a diffusers pipeline. Check the source.",
}
Progress = Callable[[int, int], None]


def download_file(repository: str, name: str, revision: str | None, progress: Progress) -> tuple[Path, str]:
    """The file, and its commit."""
    listed = [file for file in _listing(repository, revision) if file.rfilename == name]
    with _watched(repository, listed, progress):
        path = Path(hf_hub_download(repository, name, revision=revision))
    return path, path.parents[name.count("/")].name


def download_folder(repository: str, revision: str | None, variant: str | None, progress: Progress) -> Path:
    """The folder is named for its commit. Diffusers can pick the files only of a standard pipeline."""
    files = _needed(_listing(repository, revision), variant)
    cached = [name for name in INDEXES if isinstance(try_to_load_from_cache(repository, name, revision=revision), str)]
    names = [file.rfilename for file in files] or cached
    with _watched(repository, files, progress):
        if MODULAR_INDEX in names and INDEX not in names:
            return Path(snapshot_download(repository, revision=revision, allow_patterns=names))
        folder = Path(DiffusionPipeline.download(repository, revision=revision, variant=variant, use_safetensors=True))
        if FOLDER_OPTIONS in names:
            hf_hub_download(repository, FOLDER_OPTIONS, revision=folder.name)
        return folder


def _needed(files: list[RepoSibling], variant: str | None) -> list[RepoSibling]:
    """The small files, and each part's weights in one variant.

    Weights beside the index are a copy in another tool's format, unless there are no others.
    """
    weights: dict[tuple[str, str | None], list[RepoSibling]] = {}
    for file in files:
        path = PurePosixPath(file.rfilename)
        if found := re.fullmatch(r"[^.]*?(?:\.([^.-]+))?(?:-\d+-of-\d+)?\.safetensors", path.name):
            weights.setdefault((str(path.parent), found[1]), []).append(file)
    needed = [file for file in files if file.rfilename.endswith(SMALL_FILES)]
    for folder in {folder for folder, _ in weights} - {"."} or {"."}:
        needed += weights.get((folder, variant)) or weights.get((folder, None), [])
    return needed


def _listing(repository: str, revision: str | None) -> list[RepoSibling]:
    """Empty if the Hub can't say. What is cached may be enough, and if not, the download gives the cause."""
    with suppress(Exception):
        return HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=10).siblings or []
    return []


def _explained(error: BaseException, repository: str) -> SetupError:
    """Diffusers buries the Hub's own answer under a guess about the network."""
    while not isinstance(error, errors.HfHubHTTPError) and (deeper := error.__cause__):
        error = deeper
    known = (answer.format(repository) for kind, answer in ANSWERS.items() if isinstance(error, kind))
    return SetupError(next(known, f"{repository} could not be downloaded. {faults.describe(error)}"))


@contextmanager
def _watched(repository: str, files: Collection[RepoSibling], progress: Progress) -> Iterator[None]:
    """The cache may hold the repository's other files and commits too. A mirror may give no hashes or sizes."""
    (cache := Path(constants.HF_HUB_CACHE)).mkdir(parents=True, exist_ok=True)
    blobs, done = cache / f"models--{repository.replace('/', '--')}" / "blobs", threading.Event()
    sizes = {file.lfs.sha256 if file.lfs else file.blob_id: file.size or 0 for file in files}
    total = sum(file.size or 0 for file in files) if None in sizes else sum(sizes.values())

    def held(*suffixes: str) -> int:
        """A file that was cut short stays there as .incomplete, but its download starts again."""
        with suppress(FileNotFoundError):  # a finished file has just been renamed
            wanted = (path for path in blobs.iterdir() if None in sizes or path.name.partition(".")[0] in sizes)
            return sum(path.stat().st_size for path in wanted if path.suffix in suffixes)
        return 0

    def watch() -> None:
        while not done.wait(0.25):
            if now := held("", ".incomplete"):
                progress(now, max(now, total))

    if (missing := total - held("")) > (free := shutil.disk_usage(cache).free):
        raise SetupError(
            f"It needs {missing / 1e9:.1f} GB more, and the Hub cache's disk has {free / 1e9:.1f} GB free. "
            "Make room, or point HF_HOME at a larger disk."
        )
    watcher = threading.Thread(target=watch, name="download")
    watcher.start()
    try:
        yield
    except OSError as error:
        raise _explained(error, repository) from error
    finally:
        done.set()
        watcher.join()
