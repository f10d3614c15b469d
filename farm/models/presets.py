"""Reads what ships with the farm: presets, family knowledge, and the demo model's folder."""

import json
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from farm.spec.card import Card, Memory, NewModel, Options
from farm.spec.filters import filter_card

HERE = Path(__file__).parent
DEMO = "demo"
DEMO_SOURCE = "builtin:demo"
DEMO_FOLDER = HERE / "demo"
DEMO_CARD = HERE / "demo-card.json"
SMOOTH = "smooth"
SMOOTH_SOURCE = "builtin:smooth"
SMOOTH_CARD = filter_card(revision="1", pipeline="minterpolate", interpolates=True)
BUILT_IN_SOURCES = (DEMO_SOURCE, SMOOTH_SOURCE)
FOLDER_OPTIONS = "farm.json"
MERGED_BY_KEY = ("defaults", "component_dtypes", "needs", "limits")


def presets() -> list[NewModel]:
    """The presets as the registry stores them. That is without `memory`, whose correction must reload nothing."""
    table = _table()
    table[DEMO]["about"] = _read(DEMO_FOLDER, FOLDER_OPTIONS)["about"]
    shared = table.pop("shared")
    models = []
    for name, options in table.items():
        source = options.pop("source")
        inherited = shared.get(options.pop("like", ""), {})
        options.pop("memory", None)
        models.append(NewModel(name=name, source=source, options=_merged(inherited, options)))
    return models


@cache
def memory_of(name: str) -> Memory | None:
    """The size of a preset's weights."""
    figures = _table().get(name, {}).get("memory")
    return Memory(**figures) if figures else None


def demo_card() -> Card:
    """The demo's card, which is shipped so that a new farm can judge a request and render it without a probe."""
    return Card.model_validate_json(DEMO_CARD.read_bytes())


def effective_options(index: dict[str, Any], folder: Path | str, own: Options) -> Options:
    """The registry's options over the folder's farm.json over the families'."""
    pipeline_class = own.pipeline or str(index.get("_class_name"))
    facts = _read(folder, "transformer/config.json") | _read(folder, "scheduler/scheduler_config.json") | index
    families = [
        family
        for family in tomllib.loads((HERE / "families.toml").read_text())["family"]
        if re.match(family.pop("classes"), pipeline_class) and family.pop("when", {}).items() <= facts.items()
    ]
    return _merged(*families, _read(folder, FOLDER_OPTIONS), own.model_dump(exclude_unset=True))


def _table() -> dict[str, Any]:
    return tomllib.loads((HERE / "presets.toml").read_text())


def _merged(*layers: dict[str, Any]) -> Options:
    """Lay options over one another. Setting one part's dtype, or refusing one more argument, keeps the others."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            if name in MERGED_BY_KEY:
                value = merged.get(name, {}) | value
            elif name == "refused":
                value = [*merged.get(name, []), *value]
            merged[name] = value
    return Options(**merged)


def _read(folder: Path | str, name: str) -> dict[str, Any]:
    """Parse a JSON file. Empty if there is no such file, or if the folder is only a Hub id."""
    if not isinstance(folder, Path) or not (folder / name).exists():
        return {}
    return dict(json.loads((folder / name).read_bytes()))
