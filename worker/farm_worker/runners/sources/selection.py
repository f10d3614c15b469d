"""Which of a repository's or a folder's files a load needs: a pipeline's, one component's, or one file."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal, Protocol

from farm.models.presets import FOLDER_OPTIONS
from farm.spec.card import Options
from farm.spec.errors import SetupError
from farm.spec.weights import MODEL_SUFFIXES
from farm_worker.runners.sources import completeness, layout, tensor_files
from farm_worker.runners.sources.layout import FINISH_COPYING, SAFETY_CHECKER, Component, Weights

CONFIG = "config.json"
MODEL_CARD = "README.md"
SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


class Selection(Protocol):
    def choose(self, paths: Collection[str], folder: Path) -> list[str]:
        """The needed ones among a repository's paths. There may be more once these are in `folder`."""

    def check(self, folder: Path) -> None:
        """Raise SetupError if a needed file is missing from `folder`, or cut short."""


@dataclass(frozen=True)
class OneFile:
    path: str

    def choose(self, paths: Collection[str], folder: Path) -> list[str]:
        return [self.path] if self.path in paths else []

    def check(self, folder: Path) -> None:
        if not (folder / self.path).is_file():
            raise SetupError(f"It has no such file as {self.path}. Check the source.")
        tensor_files.shapes(folder / self.path)


@dataclass(frozen=True)
class OneComponent:
    component: Component
    variant: str | None
    needs_weights: bool = True

    def choose(self, paths: Collection[str], folder: Path) -> list[str]:
        subfolder = self.component.subfolder
        names = self._choose_names(layout.names_in(subfolder, paths), folder / subfolder)
        return [str(PurePosixPath(subfolder, name)) for name in names]

    def check(self, folder: Path) -> None:
        own_folder = folder / self.component.subfolder
        completeness.check_component(own_folder, self.component, self.variant, needs_weights=self.needs_weights)

    def _choose_names(self, names: list[str], own_folder: Path) -> list[str]:
        """No more than diffusers would download, so that a cache that it filled counts as whole."""
        candidates = layout.find_weights(names, self.variant)
        if not candidates or layout.WEIGHTLESS_CLASS.search(self.component.class_name):
            return [name for name in names if name.endswith(SMALL_FILES)]
        wanted = {CONFIG}
        if self.needs_weights:
            wanted.update(_weights_to_fetch(candidates, names, own_folder))
        return [name for name in names if name in wanted]


@dataclass(frozen=True)
class WholePipeline:
    variant: str | None
    pipeline: str | None = None
    """The class to load, in place of the one that the index names."""
    weights: Literal["all", "all_but_denoiser", "none"] = "all"
    left_out: tuple[str, ...] = ()
    """Components that are not loaded."""

    def choose(self, paths: Collection[str], folder: Path) -> list[str]:
        index_name = layout.index_name(paths, self.pipeline)
        if index_name is None:
            return []
        if not (folder / index_name).is_file():
            return [index_name]
        index = layout.read_index(folder, self.pipeline)
        extras = [FOLDER_OPTIONS, MODEL_CARD] if is_combined(index.get("_class_name")) else [FOLDER_OPTIONS]
        chosen = {index_name, *(name for name in extras if name in paths)}
        for component in self._components(index):
            if component.subfolder and layout.names_in(component.subfolder, paths):
                chosen.update(self.of(component).choose(paths, folder))
            elif component.location is None and CONFIG in paths:
                chosen.update(self.of(component.at_root()).choose(paths, folder))
        return sorted(chosen)

    def check(self, folder: Path) -> None:
        """Pickles are refused last: in a folder that is still being copied, they may only have come first."""
        index = layout.read_index(folder, self.pipeline)
        refusal = None
        for component in self._components(index):
            if is_in_folder(component, folder) or self._must_have_folder(component, folder, index.get("_class_name")):
                try:
                    self.of(component).check(folder)
                except completeness.OnlyPickles as error:
                    refusal = error
        if refusal:
            raise refusal

    def of(self, component: Component) -> OneComponent:
        is_weightless = self.weights == "none" or (self.weights == "all_but_denoiser" and component.is_denoiser)
        return OneComponent(component, self.variant, needs_weights=not is_weightless)

    def _components(self, index: dict[str, Any]) -> list[Component]:
        return [component for component in layout.components(index) if component.name not in self.left_out]

    def _must_have_folder(self, component: Component, folder: Path, class_name: object) -> bool:
        if component.location is not None or is_combined(class_name):
            return False  # it may be in another repository
        if self.pipeline is not None:
            return False  # that class may not take it
        if self.weights == "none" and component.name == SAFETY_CHECKER:
            return False
        return not (folder / CONFIG).is_file()  # in a flat layout, its files are beside the index


def _weights_to_fetch(candidates: list[Weights], names: list[str], own_folder: Path) -> set[str]:
    """A repository may hold the same weights cut up in two ways. Diffusers reads those that the shard index names."""
    indexes = {name for weights in candidates for name in weights.shard_indexes if name in names}
    own_index = next((name for name in sorted(indexes) if name.startswith("diffusion_pytorch_model")), None)
    if own_index is None or len(candidates) == 1:
        return indexes | {name for weights in candidates for name in weights.files}
    if not (own_folder / own_index).is_file():
        return {own_index}
    return {own_index, *layout.read_json(own_folder / own_index)["weight_map"].values()}


@dataclass(frozen=True)
class EveryFile:
    """The folder of a model that has a runner of its own. It has no index to say what is needed."""

    def choose(self, paths: Collection[str], folder: Path) -> list[str]:
        return sorted(path for path in paths if path.endswith(MODEL_SUFFIXES))

    def check(self, folder: Path) -> None:
        files = [path for path in folder.rglob("*") if path.suffix in MODEL_SUFFIXES and not path.name.startswith(".")]
        if not files:
            raise SetupError(f"Its folder has no file of these types: {', '.join(MODEL_SUFFIXES)}. {FINISH_COPYING}")
        for file in files:
            if file.suffix == ".safetensors":
                tensor_files.shapes(file)


def folder_selection(options: Options) -> Selection:
    """What is needed of the folder that is a model's source."""
    if options.runner:
        return EveryFile()
    return WholePipeline(options.variant, options.pipeline, left_out=tuple(options.left_out))


def is_in_folder(component: Component, folder: Path) -> bool:
    return bool(component.subfolder) and (folder / component.subfolder).is_dir()


def is_combined(class_name: object) -> bool:
    """Whether it is a pipeline, like Kandinsky's, whose model card names another repository for its prior."""
    return "Combined" in str(class_name)
