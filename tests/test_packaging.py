"""The dependencies that a new release could break are bounded, and the bounds admit the versions that were tested."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *(line for extra in project["optional-dependencies"].values() for line in extra)]
    return {each.name: each.specifier for each in map(Requirement, lines) if each.name != project["name"]}


def pinned_versions():
    pins = [line.split("==") for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line]
    return {name.lower().replace("_", "-"): Version(version) for name, version in pins}


def test_every_dependency_is_pinned_within_its_bounds():
    pinned = pinned_versions()
    assert [name for name, bounds in requirements().items() if name not in pinned or pinned[name] not in bounds] == []


def test_an_untested_torch_or_attention_binary_is_never_installed():
    torch = pinned_versions()["torch"]
    assert f"{torch.major}.{torch.minor + 1}" not in requirements()["torch"]
    assert [bound.operator for bound in requirements()["fa3-fwd"]] == ["=="]
