"""Gets all of a model's files onto this machine, so that loading it needs no network. It doesn't load torch."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub import ModelCard

from farm.models import presets
from farm.spec.errors import InvalidRequest, SetupError
from farm.spec.model_config import UPLOADED, ModelConfig
from farm_worker.protocol import Downloading, Snapshot
from farm_worker.runners.sources import completeness, fingerprint, hub, layout, single_file
from farm_worker.runners.sources.download_messages import HubRequest
from farm_worker.runners.sources.selection import (
    MODEL_CARD,
    OneFile,
    Selection,
    WholePipeline,
    is_combined,
    is_in_folder,
)

NOT_MOUNTED = "Its files are not on this worker. Mount them at the same path, or add it with --upload."


def fetch(
    config: ModelConfig,
    local: Path | None,
    send: Callable[[Downloading], object],
    is_abandoned: Callable[[], bool] = lambda: False,
) -> Snapshot:
    """Find or download a model's files. `local` is where an uploaded model has been put.

    Whatever may mend is raised as Unavailable or SetupError. A download stops soon after `is_abandoned` says so.
    """
    watcher = hub.Watcher(lambda done, total: send(Downloading(config.name, done, total)), is_abandoned)
    fetcher = _Fetcher(config, watcher)
    try:
        path, revision = fetcher.get_upload(local) if local else fetcher.get_source()
        if path.is_dir():
            return fetcher.complete_folder(path, revision)
        return fetcher.complete_file(path, revision)
    except OSError as error:
        raise SetupError(f"Its files can't be read on this worker: {error.strerror or error}.") from error


class _Fetcher:
    def __init__(self, config: ModelConfig, watcher: hub.Watcher) -> None:
        self._config = config
        self._watcher = watcher
        options = config.options
        self._pipeline = WholePipeline(options.variant, options.pipeline, left_out=tuple(options.left_out))

    def get_upload(self, path: Path) -> tuple[Path, str]:
        """An upload is checked against its hashes, so what it lacks was never there."""
        try:
            self._check_local(path)
        except SetupError as error:
            raise InvalidRequest(error.message.replace(layout.FINISH_COPYING, "Upload it again, whole.")) from error
        return path, self._config.source.removeprefix(UPLOADED)[: fingerprint.REVISION_LENGTH]

    def get_source(self) -> tuple[Path, str]:
        """The folder or the file, and its revision.

        A Hub model stays on the commit that its card names, so that every worker has the same weights.
        """
        config = self._config
        if config.source == presets.DEMO_SOURCE or config.source.startswith("/"):
            path = presets.DEMO_FOLDER if config.source == presets.DEMO_SOURCE else Path(config.source)
            self._check_local(path)
            return path, fingerprint.revision_of(path)
        revision = config.card.revision if config.card else config.options.revision
        if config.source.endswith(".safetensors") and config.source.count("/") >= 2:
            owner, repository, name = config.source.split("/", 2)
            folder = self._get_folder(f"{owner}/{repository}", OneFile(name), revision)
            return folder / name, folder.name
        folder = self._get_folder(config.source, self._pipeline, revision)
        return folder, folder.name

    def complete_folder(self, folder: Path, revision: str) -> Snapshot:
        """Get the components that the folder says are elsewhere."""
        index = layout.read_index(folder, self._pipeline.pipeline)
        for component in layout.components(index):
            if component.location and not is_in_folder(component, folder):
                self._get_folder(component.location, self._pipeline.of(component), component.revision)
        if is_combined(self._pipeline.pipeline or index.get("_class_name")) and (folder / MODEL_CARD).is_file():
            for prior in ModelCard.load(folder / MODEL_CARD).data.get("prior", []):
                self._get_folder(prior, WholePipeline(self._pipeline.variant))
        size = sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
        return Snapshot(folder, index, revision, size)

    def complete_file(self, file: Path, revision: str) -> Snapshot:
        """Get the configs, and the other components too if the file holds only a denoiser."""
        tensor_names = completeness.tensor_names(file)
        single_file.refuse_scaled_fp8(tensor_names)
        config_source = self._config.options.config or single_file.guess_config(file)
        variant = self._pipeline.variant
        folder = self._get_folder(config_source, WholePipeline(variant, weights="none"))
        if not single_file.holds_whole_pipeline(tensor_names, layout.read_index(folder, None)):
            folder = self._get_folder(config_source, WholePipeline(variant, weights="all_but_denoiser"), folder.name)
        return Snapshot(folder, layout.read_index(folder, None), revision, file.stat().st_size, file)

    def _get_folder(self, location: str, selection: Selection, revision: str | None = None) -> Path:
        """`location` is a folder on this machine, or a Hub id."""
        if location.startswith("/"):
            if not Path(location).is_dir():
                raise SetupError(f"It needs {location}, which is not on this worker. Mount it at the same path.")
            selection.check(Path(location))
            return Path(location)
        request = HubRequest(location, revision or "main", selection, was_loaded_before=self._config.card is not None)
        return hub.get(request, self._watcher)

    def _check_local(self, path: Path) -> None:
        if path.is_file():
            completeness.tensor_names(path)
        elif path.is_dir() and any(path.iterdir()):
            self._pipeline.check(path)
        else:
            raise SetupError(NOT_MOUNTED)
