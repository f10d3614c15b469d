"""Reads what ships with the farm: presets, family knowledge, and the demo model's folder."""

import json
import tomllib
from pathlib import Path
from typing import Any

from farm.spec.card import Card, NewModel, Options

HERE = Path(__file__).parent
DEMO, DEMO_SOURCE, DEMO_FOLDER = "demo", "builtin:demo", HERE / "demo"
DEMO_CARD = HERE / "demo-card.json"


def presets() -> list[NewModel]:
    table = tomllib.loads((HERE / "presets.toml").read_text())
    table[DEMO]["about"] = _folder_options(DEMO_FOLDER)["about"]
    return [NewModel(name=name, source=entry.pop("source"), options=Options(**entry)) for name, entry in table.items()]


def demo_card() -> Card:
    """Shipped, so that a new farm can judge a request and render it without probing first."""
    return Card.model_validate_json(DEMO_CARD.read_bytes())


def effective_options(index: dict[str, Any], folder: Path | str, own: Options) -> Options:
    """The registry's options over the folder's farm.json over the family's. Defaults merge argument by argument."""
    index = index | ({"_class_name": own.pipeline} if own.pipeline else {})
    families = tomllib.loads((HERE / "families.toml").read_text())["family"]
    layers = [family for family in families if family.pop("when").items() <= index.items()]
    merged: dict[str, Any] = {}
    for layer in [*layers, _folder_options(folder), own.model_dump(exclude_unset=True)]:
        merged |= layer | {"defaults": merged.get("defaults", {}) | layer.get("defaults", {})}
    return Options(**merged)


def _folder_options(folder: Path | str) -> dict[str, Any]:
    """A Hub id has none."""
    held = isinstance(folder, Path) and (folder / "farm.json").exists()
    return dict(json.loads(Path(folder, "farm.json").read_bytes())) if held else {}
