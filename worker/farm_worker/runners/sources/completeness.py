"""Finds what is missing from a folder that is half copied.

The libraries can't be left to it: they blame the model for some gaps, and fill others in silence, as with a
tokenizer that has no vocabulary.
"""

from pathlib import Path

from farm.spec.errors import InvalidRequest, SetupError
from farm_worker.runners.sources import layout, tensor_files
from farm_worker.runners.sources.layout import FINISH_COPYING, Component, Weights

TOKENIZER_SETTINGS = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"}
TOKENIZERS_WITHOUT_VOCABULARY = ("ByT5", "Canine", "Perceiver", "Auto")
TOKENIZERS_WITH_MERGES = ("CLIP", "GPT2", "Qwen2", "Roberta")
PICKLES = (".bin", ".ckpt", ".pt", ".pth")


class OnlyPickles(InvalidRequest):
    """A component's weights are there, but in a format that is never loaded."""


def check_component(folder: Path, component: Component, variant: str | None, *, needs_weights: bool) -> None:
    """Raise SetupError unless the component's own folder has all of its files, whole."""
    names = [name for name in layout.file_names(folder) if not name.startswith(".")]
    if not names:
        raise _lacks(component, "files")
    if not any(name.endswith("config.json") for name in names):
        raise _lacks(component, "config")
    for name in names:
        if name.endswith("config.json") or name == "tokenizer.json":
            layout.read_json(folder / name)
    if not layout.WEIGHTLESS_CLASS.search(component.class_name):
        if needs_weights and "config.json" in names:
            _check_weights(folder, component, names, variant)
    elif component.library == "transformers" and "Tokenizer" in component.class_name:
        _check_vocabulary(component, set(names))


def _check_weights(folder: Path, component: Component, names: list[str], variant: str | None) -> None:
    """A folder may hold the same weights under two names, and then one set is enough."""
    candidates = layout.find_weights(names, variant)
    if any(name.endswith(PICKLES) for name in names) and not any(".safetensors" in name for name in names):
        raise OnlyPickles(f"Its {component.name} has only pickled weights, which can run code. Save it as safetensors.")
    if not candidates:
        raise _lacks(component, "safetensors weights")
    whole = [weights for weights in candidates if _has_every_shard(folder, weights)]
    if not whole:
        raise _lacks(component, "full set of shards, with their index")
    for weights in whole:
        for name in weights.files:
            tensor_files.shapes(folder / name)


def _has_every_shard(folder: Path, weights: Weights) -> bool:
    if not weights.shard_indexes:
        return True
    for name in weights.shard_indexes:
        if (folder / name).is_file():
            shards = set(layout.read_json(folder / name)["weight_map"].values())
            return all((folder / shard).is_file() for shard in shards)
    return False


def _check_vocabulary(component: Component, names: set[str]) -> None:
    if "tokenizer.json" in names or component.class_name.startswith(TOKENIZERS_WITHOUT_VOCABULARY):
        return
    if names <= TOKENIZER_SETTINGS:
        raise _lacks(component, "vocabulary")
    if component.class_name.startswith(TOKENIZERS_WITH_MERGES) and not names >= {"vocab.json", "merges.txt"}:
        raise _lacks(component, "vocab.json with its merges.txt")


def _lacks(component: Component, what: str) -> SetupError:
    return SetupError(f"Its {component.name} has no {what}. {FINISH_COPYING}")
