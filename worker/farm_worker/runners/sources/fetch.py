"""Gets all of a model's files onto this machine, so that loading it needs no network. It doesn't load torch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from huggingface_hub import ModelCard

from farm.models import presets
from farm.spec.card import Options
from farm.spec.errors import InvalidRequest, SetupError
from farm.spec.model_config import UPLOADED, ModelConfig
from farm.spec.weights import CHECKPOINT_SUFFIXES
from farm_worker.protocol import Downloading, LoraFile, Snapshot
from farm_worker.runners import installed
from farm_worker.runners.sources import fingerprint, hub, layout, single_file, tensor_files
from farm_worker.runners.sources.download_messages import HubRequest
from farm_worker.runners.sources.selection import (
    MODEL_CARD,
    OneFile,
    Selection,
    WholePipeline,
    folder_selection,
    is_combined,
    is_in_folder,
)

NOT_MOUNTED = "Its files are not on this worker. Mount them at the same path, or add it with --upload."
REVISION_SEPARATOR = "+"
"""A model's revision is its source's, then that of each further file: a second expert, and its LoRAs."""


def fetch(
    config: ModelConfig,
    local: Path | None,
    send: Callable[[Downloading], object],
    is_abandoned: Callable[[], bool] = lambda: False,
) -> Snapshot:
    """Find or download a model's files. `local` is where an uploaded model has been put.

    Whatever may mend is raised as Unavailable or SetupError. A download stops soon after `is_abandoned` says so.
    """
    if config.source == presets.SMOOTH_SOURCE:
        return Snapshot(presets.HERE, {}, presets.SMOOTH_CARD.revision, size=0)
    watcher = hub.Watcher(lambda done, total: send(Downloading(config.name, done, total)), is_abandoned)
    fetcher = _Fetcher(config, watcher)
    if config.options.runner:
        installed.find_runner(config.options.runner)  # before a download that would be in vain
    try:
        path = fetcher.get_upload(local) if local else fetcher.get_source()
        if config.options.runner or _is_upscaler(path, config.options):
            return fetcher.as_it_is(path)
        snapshot = fetcher.complete_folder(path) if path.is_dir() else fetcher.complete_file(path)
        return fetcher.add_loras(snapshot)
    except OSError as error:
        raise SetupError(f"Its files can't be read on this worker: {error.strerror or error}.") from error


class _Fetcher:
    def __init__(self, config: ModelConfig, watcher: hub.Watcher) -> None:
        self._config = config
        self._watcher = watcher
        options = config.options
        self._pipeline = WholePipeline(options.variant, options.pipeline, left_out=tuple(options.left_out))
        self._pinned = config.card.revision.split(REVISION_SEPARATOR) if config.card else []
        """The commits that its card names. It stays on those, so that every worker has the same weights."""
        self._revisions: list[str] = []
        """Those of what has been fetched so far, in the same order."""

    def get_upload(self, path: Path) -> Path:
        self._revisions.append(self._config.source.removeprefix(UPLOADED)[: fingerprint.REVISION_LENGTH])
        return self._check_upload(path)

    def get_source(self) -> Path:
        """The model's folder or its file."""
        source = self._config.source
        location = str(presets.DEMO_FOLDER) if source == presets.DEMO_SOURCE else source
        return self._get(location, self._config.options.revision)

    def as_it_is(self, path: Path) -> Snapshot:
        """The files of a model that has a runner of its own."""
        if self._config.options.loras or self._config.options.low_noise:
            raise InvalidRequest("runner: A model that has one takes neither `loras` nor `low_noise`. Leave them out.")
        if path.is_dir():
            return Snapshot(path, {}, self._revision(), _safetensors_bytes(path))
        return Snapshot(path.parent, {}, self._revision(), path.stat().st_size, path)

    def complete_folder(self, folder: Path) -> Snapshot:
        """Get the components that the folder says are elsewhere."""
        if self._config.options.low_noise:
            raise InvalidRequest("low_noise: It goes with a source that is a single file, and this one is a folder.")
        index = layout.read_index(folder, self._pipeline.pipeline)
        for component in layout.components(index):
            if component.location and not is_in_folder(component, folder):
                self._get_folder(component.location, self._pipeline.of(component), component.revision)
        if is_combined(self._pipeline.pipeline or index.get("_class_name")) and (folder / MODEL_CARD).is_file():
            for prior in ModelCard.load(folder / MODEL_CARD).data.get("prior", []):
                self._get_folder(prior, WholePipeline(self._pipeline.variant))
        return Snapshot(folder, index, self._revision(), _safetensors_bytes(folder))

    def complete_file(self, file: Path) -> Snapshot:
        """Get the configs, any second expert, and the other components too if the file holds only a denoiser."""
        options = self._config.options
        shapes = tensor_files.shapes(file)
        single_file.refuse_lora(file, shapes)
        config_source = options.config or single_file.guess_config(file, shapes, is_pair=bool(options.low_noise))
        configs = replace(self._pipeline, pipeline=None, weights="none")
        folder = self._get_folder(config_source, configs)
        index = layout.read_index(folder, None)
        denoisers = single_file.denoisers_of(index, options)
        low_noise_file = self._get_low_noise(options.low_noise, file) if options.low_noise else None
        size = sum(each.stat().st_size for each in (file, low_noise_file) if each)
        if tensor_files.is_gguf(file) or not single_file.holds_whole_pipeline(shapes, index):
            folder = self._get_folder(config_source, replace(configs, weights="all_but_denoiser"), folder.name)
            if tensor_files.is_quantized(file):  # it may be small enough to pass for a model that runs in float32
                others = [component for component in layout.components(index) if component not in denoisers]
                size += sum(_safetensors_bytes(folder / component.subfolder) for component in others)
        return Snapshot(folder, index, self._revision(), size, file, low_noise_file)

    def add_loras(self, snapshot: Snapshot) -> Snapshot:
        """Get those that the options bind to the model."""
        if "_class_name" not in snapshot.index:
            return snapshot  # loading says what is wrong with it
        files = []
        for lora in presets.effective_options(snapshot.index, snapshot.parts, self._config.options).loras:
            path = self._get_file("loras", lora.source, lora.revision, (".safetensors",))
            files.append(LoraFile(path, self._revisions[-1], path.name, lora.scale, lora.expert))
        return replace(snapshot, revision=self._revision(), loras=tuple(files))

    def _revision(self) -> str:
        return REVISION_SEPARATOR.join(self._revisions)

    def _get_low_noise(self, location: str, high_noise_file: Path) -> Path:
        source = self._config.source
        uploaded = high_noise_file.parent / location
        if source.startswith(UPLOADED) and not location.startswith("/") and uploaded.is_file():
            return self._check_upload(uploaded)
        is_same_repository = location.split("/")[:2] == source.split("/")[:2]
        revision = self._revisions[0] if is_same_repository else None
        return self._get_file("low_noise", location, revision, CHECKPOINT_SUFFIXES)

    def _get_file(self, option: str, location: str, revision: str | None, suffixes: tuple[str, ...]) -> Path:
        if not location.endswith(suffixes) or not (location.startswith("/") or location.count("/") >= 2):
            remedy = f"Give owner/name/file on the Hub or an absolute path, ending in {' or '.join(suffixes)}."
            raise InvalidRequest(f"{option}: '{location}' names no such file. {remedy}")
        if location.startswith("/") and not Path(location).is_file():
            raise _not_here(location)
        return self._get(location, revision)

    def _get(self, location: str, revision: str | None) -> Path:
        """Get a folder or a file that is part of the model's revision."""
        if location.startswith("/"):
            self._check_local(Path(location))
            self._revisions.append(fingerprint.revision_of(Path(location)))
            return Path(location)
        if len(self._revisions) < len(self._pinned):
            revision = self._pinned[len(self._revisions)]
        if location.endswith(CHECKPOINT_SUFFIXES) and location.count("/") >= 2:
            owner, repository, name = location.split("/", 2)
            folder = self._get_folder(f"{owner}/{repository}", OneFile(name), revision)
            path = folder / name
        else:
            folder = self._get_folder(location, folder_selection(self._config.options), revision)
            path = folder
        self._revisions.append(folder.name)
        return path

    def _get_folder(self, location: str, selection: Selection, revision: str | None = None) -> Path:
        """`location` is a folder on this machine, or a Hub id."""
        if location.startswith("/"):
            if not Path(location).is_dir():
                raise _not_here(location)
            selection.check(Path(location))
            return Path(location)
        request = HubRequest(location, revision or "main", selection, was_loaded_before=self._config.card is not None)
        return hub.get(request, self._watcher)

    def _check_upload(self, path: Path) -> Path:
        """An upload is checked against its hashes, so what it lacks was never there."""
        try:
            self._check_local(path)
        except SetupError as error:
            raise InvalidRequest(error.message.replace(layout.FINISH_COPYING, "Upload it again, whole.")) from error
        return path

    def _check_local(self, path: Path) -> None:
        if path.is_file():
            tensor_files.shapes(path)
        elif path.is_dir() and any(path.iterdir()):
            folder_selection(self._config.options).check(path)
        else:
            raise SetupError(NOT_MOUNTED)


def _is_upscaler(path: Path, options: Options) -> bool:
    return path.is_file() and not options.config and single_file.is_upscaler(tensor_files.shapes(path))


def _not_here(location: str) -> SetupError:
    return SetupError(f"It needs {location}, which is not on this worker. Mount it at the same path.")


def _safetensors_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))
