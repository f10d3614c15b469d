"""The layout of a diffusers pipeline's folder: its index, its components, and which files hold their weights."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from farm.spec.errors import SetupError
from farm.spec.weights import INDEXES

DENOISER = re.compile(r"transformer|unet|^prior$|^decoder$")
SAFETY_CHECKER = "safety_checker"
"""Diffusers leaves this component out of a pipeline that it reads from a single file."""
WEIGHTLESS_CLASS = re.compile(r"Tokenizer|Processor|Extractor|Scheduler")
WEIGHTS_FILE = re.compile(
    r"(?P<stem>diffusion_pytorch_model|pytorch_model|model)"
    r"(?:\.(?P<variant>[^.]+?))?"
    r"(?:-\d+-of-(?P<shards>\d+)(?:\.(?P<old_style_variant>[^.]+))?)?"
    r"\.safetensors"
)
FINISH_COPYING = "If it is being copied, it will load once that is done. If not, copy it again."


@dataclass(frozen=True)
class Component:
    """One entry of an index, such as the VAE."""

    name: str
    library: str
    class_name: str
    subfolder: str
    location: str | None
    """In a modular index: the Hub id or folder that it is read from, unless the pipeline's own folder has it."""
    revision: str | None

    @property
    def is_denoiser(self) -> bool:
        return DENOISER.search(self.name) is not None

    def at_root(self) -> "Component":
        return replace(self, subfolder="")


@dataclass(frozen=True)
class Weights:
    """A component's weights, in one file or in shards."""

    files: list[str]
    shard_indexes: list[str]
    """The names that the list of shards may have. Empty if there are no shards."""


def index_name(names: Collection[str], pipeline: str | None) -> str | None:
    """Which of these files is the index, for the pipeline class that the options name."""
    preferred = reversed(INDEXES) if "Modular" in (pipeline or "") else INDEXES
    return next((name for name in preferred if name in names), None)


def read_index(folder: Path, pipeline: str | None) -> dict[str, Any]:
    name = index_name(file_names(folder), pipeline)
    if name is None:
        raise SetupError(
            f"The model's folder has no {' or '.join(INDEXES)}, so it is not a diffusers pipeline. {FINISH_COPYING}"
        )
    index = read_json(folder / name)
    if not isinstance(index, dict):
        raise SetupError(f"Its {name} is not an index of components. Check the source.")
    return index


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise cut_short(path) from error


def cut_short(path: Path) -> SetupError:
    return SetupError(f"Its file {path.parent.name}/{path.name} is cut short or damaged. {FINISH_COPYING}")


def file_names(folder: Path) -> list[str]:
    """The files directly in a folder, which may not exist."""
    return sorted(path.name for path in folder.glob("*") if path.is_file())


def components(index: dict[str, Any]) -> list[Component]:
    """The entries that name a class. An index also holds settings, and components that are left out."""
    found = []
    for name, entry in index.items():
        match entry:
            case [str(library), str(class_name)] if not name.startswith("_"):
                found.append(Component(name, library, class_name, subfolder=name, location=None, revision=None))
            case [_, _, {"type_hint": [str(library), str(class_name)]} as spec]:
                location = spec.get("pretrained_model_name_or_path") or spec.get("repo")
                if location:
                    subfolder = spec.get("subfolder") or ""
                    found.append(Component(name, library, class_name, subfolder, location, spec.get("revision")))
    return found


def names_in(subfolder: str, paths: Collection[str]) -> list[str]:
    """The names of the files directly in a subfolder, out of a repository's paths."""
    parsed = (PurePosixPath(path) for path in paths)
    return [path.name for path in parsed if path.parent == PurePosixPath(subfolder)]


def find_weights(names: Collection[str], variant: str | None) -> list[Weights]:
    """A component's weights in this variant or, as in diffusers, in the plain one if it has no such variant."""
    return _weights_of_variant(names, variant) or _weights_of_variant(names, None)


def _weights_of_variant(names: Collection[str], variant: str | None) -> list[Weights]:
    groups: dict[tuple[str, str | None], list[str]] = {}
    for name in sorted(names):
        match = WEIGHTS_FILE.fullmatch(name)
        if match and (match["variant"] or match["old_style_variant"]) == variant:
            groups.setdefault((match["stem"], match["shards"]), []).append(name)
    return [Weights(files, _shard_indexes(stem, variant) if shards else []) for (stem, shards), files in groups.items()]


def _shard_indexes(stem: str, variant: str | None) -> list[str]:
    if variant is None:
        return [f"{stem}.safetensors.index.json"]
    return [f"{stem}.safetensors.index.{variant}.json", f"{stem}.safetensors.{variant}.index.json"]
