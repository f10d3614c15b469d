"""The process that makes every call to the Hub. It can be killed, which no thread in a call to xet can."""

import glob
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, snapshot_download
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from farm.host import packages
from farm.spec.errors import FarmError, InvalidRequest, NotFound, SetupError, Unavailable
from farm_worker import blame
from farm_worker.runners.sources import hub_cache, layout
from farm_worker.runners.sources.download_messages import Asking, Finished, HubRequest, Progress
from farm_worker.runners.sources.layout import FINISH_COPYING

REPORT_SECONDS = 0.25
CHUNK_BYTES = 2**18
"""The library's 10 MB for each of eight streams would make a slow line look like a silent one."""
MORE_ROOM = "Make room, or point HF_HOME at a larger disk."

Send = Callable[[Asking | Progress | Finished | FarmError], None]


class ReceivedBytes(tqdm):
    """Stands in for the library's progress bars, of which one counts the bytes that come from the network."""

    count = 0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._counts_network = options.get("desc") == "Downloading bytes"
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    def update(self, n: float | None = 1) -> None:
        if self._counts_network:
            ReceivedBytes.count += int(n or 0)


class Download:
    def __init__(self, request: HubRequest, commit: str, files: list[RepoSibling]) -> None:
        self._request = request
        self._commit = commit
        self._files = {file.rfilename: file for file in files}
        self._folder = hub_cache.snapshot_folder(request.repository, commit)
        self._chosen: list[str] = []

    def run(self) -> None:
        """Fetch the index first, where there is one, and then what it names."""
        request = self._request
        self._remove_damaged_files()
        while (chosen := self._choose()) != self._chosen:
            self._chosen = chosen
            self._fetch_chosen()
        with _blaming_the_commit(request.repository):
            request.selection.check(self._folder)
        hub_cache.record_ref(request.repository, request.revision, self._commit)

    def progress(self) -> Progress:
        """Files that another worker is downloading into the same cache count too."""
        sizes = {path: self._files[path].size or 0 for path in self._chosen}
        done = sum(size for path, size in sizes.items() if (self._folder / path).exists())
        done += hub_cache.partial_bytes(self._request.repository)
        return Progress(done, max(done, sum(sizes.values())), ReceivedBytes.count)

    def _choose(self) -> list[str]:
        with _blaming_the_commit(self._request.repository):
            return self._request.selection.choose(self._files, self._folder)

    def _fetch_chosen(self) -> None:
        repository = self._request.repository
        missing = [path for path in self._chosen if not (self._folder / path).exists()]
        if not missing:
            return
        self._check_packages()
        self._check_disk(missing)
        patterns = [glob.escape(path) for path in missing]
        snapshot_download(repository, revision=self._commit, allow_patterns=patterns, tqdm_class=ReceivedBytes)
        if not all((self._folder / path).exists() for path in missing):  # the library falls back on the cache
            raise Unavailable(f"The Hub stopped answering while {repository} was downloaded.")

    def _remove_damaged_files(self) -> None:
        for path, listed in self._files.items():
            file = self._folder / path
            if file.exists() and listed.size not in (None, file.stat().st_size):
                file.resolve().unlink()
                file.unlink(missing_ok=True)

    def _check_packages(self) -> None:
        """The index comes before the weights, and names the classes that will load them."""
        index_name = layout.index_name(self._chosen, None)
        if index_name is None or not (self._folder / index_name).is_file():
            return
        index = layout.read_index(self._folder, None)
        wanted = [part for part in layout.components(index) if layout.names_in(part.subfolder, self._chosen)]
        class_names = [str(index.get("_class_name")), *(part.class_name for part in wanted)]
        if missing := packages.find_missing(class_names):
            raise SetupError(missing)

    def _check_disk(self, paths: list[str]) -> None:
        """A file that another commit shares is there already. A mirror may give no hashes or sizes."""
        blobs = hub_cache.repository_folder(self._request.repository) / "blobs"
        needed = sum(self._files[path].size or 0 for path in paths if not _is_among(blobs, self._files[path]))
        needed -= hub_cache.partial_bytes(self._request.repository)
        hub_cache.root().mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(hub_cache.root()).free
        if needed > free:
            raise SetupError(
                f"It needs {needed / 1e9:.1f} GB more, and the Hub cache's disk has {free / 1e9:.1f} GB free. "
                + MORE_ROOM
            )


@contextmanager
def _blaming_the_commit(repository: str) -> Iterator[None]:
    """What a whole download still lacks, the commit lacks, and no wait will mend that."""
    try:
        yield
    except SetupError as error:
        problem = error.message.replace(FINISH_COPYING, "Check the source.")
        raise InvalidRequest(f"{repository} can't be used. {problem}") from error


def _is_among(blobs: Path, file: RepoSibling) -> bool:
    etag = file.lfs.sha256 if file.lfs else file.blob_id
    return etag is not None and (blobs / etag).exists()


def explain(error: BaseException, request: HubRequest) -> FarmError:
    """Say why a download failed. Only the Hub's own word that something doesn't exist makes a lasting error."""
    if isinstance(error, FarmError):
        return error
    while not isinstance(error, errors.HfHubHTTPError) and error.__cause__:
        error = error.__cause__  # the library buries the Hub's answer under a guess about the network
    repository = request.repository
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_answer(error, request)
    if isinstance(error, errors.HFValidationError):
        return InvalidRequest(f"{repository} is not a Hub id. Give owner/name, or a path that begins with a slash.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return SetupError(f"{repository} is not in the Hub cache, and HF_HUB_OFFLINE is set. Unset it.")
    if _is_full_disk(error):
        return SetupError(f"The Hub cache's disk filled while {repository} was downloaded. {MORE_ROOM}")
    if isinstance(error, OSError) and error.errno in blame.MACHINE_FAULTS:
        return SetupError(f"The Hub cache can't be written: {error.strerror}. Point HF_HOME at another folder.")
    return Unavailable(f"{repository} could not be downloaded from the Hub. {blame.describe(error)}")


def _explain_answer(error: errors.HfHubHTTPError, request: HubRequest) -> FarmError:
    repository = request.repository
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return SetupError(f"{repository} is gated. Accept its terms on the Hub, and give workers HF_TOKEN.")
    if isinstance(error, errors.RevisionNotFoundError):
        return NotFound(f"{repository} has no such revision. Name another with `farm models reload --revision`.")
    if isinstance(error, errors.RepositoryNotFoundError):
        if status == 401 and request.was_loaded_before:  # the Hub hides a private repository in this way
            return SetupError(f"The Hub doesn't show {repository} to this worker. Give it HF_TOKEN.")
        return NotFound(f"The Hub has no {repository}. Check the name; if it is private, give workers HF_TOKEN.")
    if status in (401, 403):
        return SetupError(f"The Hub refuses this worker {repository} ({status}). Check HF_TOKEN, and any proxy.")
    return Unavailable(f"The Hub answers {status} for {repository}.")


def _is_full_disk(error: BaseException) -> bool:
    """Xet's errors carry the system's number only in their text."""
    if isinstance(error, OSError) and error.errno in blame.DISK_FULL:
        return True
    return any(f"(os error {number})" in str(error) for number in blame.DISK_FULL)


def _download(request: HubRequest, send: Send) -> str:
    send(Asking())
    info = HfApi().model_info(request.repository, revision=request.revision, files_metadata=True)
    if not hub_cache.is_commit(info.sha or ""):
        raise Unavailable(f"The Hub's answer for {request.repository} names no commit. Check HF_ENDPOINT.")
    commit = str(info.sha)
    download = Download(request, commit, info.siblings or [])
    send(download.progress())
    threading.Thread(target=_report_progress, args=(download, send), daemon=True).start()
    download.run()
    return commit


def _report_progress(download: Download, send: Send) -> None:
    while True:
        time.sleep(REPORT_SECONDS)
        send(download.progress())


def _exit_with_parent(connection: Connection) -> None:
    """The worker sends nothing after the request, so this wakes only once it has gone."""
    connection.poll(None)
    hub_cache.remove_partial_files_of(os.getpid())
    os._exit(1)


def main() -> None:
    constants.DOWNLOAD_CHUNK_SIZE = CHUNK_BYTES
    connection = Connection(int(sys.argv[1]))
    request = connection.recv()
    threading.Thread(target=_exit_with_parent, args=(connection,), daemon=True).start()
    lock = threading.Lock()

    def send(message: object) -> None:
        with lock, suppress(OSError):  # the worker has gone
            connection.send(message)

    try:
        send(Finished(_download(request, send)))
    except Exception as error:  # noqa: BLE001 - the task boundary
        send(explain(error, request))


if __name__ == "__main__":
    main()
