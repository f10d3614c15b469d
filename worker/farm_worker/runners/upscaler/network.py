"""Reads an upscaler's file with spandrel, which tells the architecture from the tensors."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from safetensors.torch import load_file

from farm.spec.errors import SetupError
from farm_worker.runners.runner import InvalidModel

TORCHVISION_MODULES = ("torchvision", "torchvision.transforms", "torchvision.transforms.functional")
TORCHVISION_NAMES = ("InterpolationMode", "normalize", "rotate")


def read_network(file: Path) -> Any:
    """Spandrel's descriptor of the model, which is called with a batch of one picture."""
    spandrel = _import_spandrel()
    try:
        network = spandrel.ModelLoader().load_from_state_dict(load_file(file))
    except spandrel.UnsupportedModelError:
        cause = f"{file.name} is no upscaler that spandrel {spandrel.__version__} knows."
        raise InvalidModel(f"{cause} If it is a denoiser, name the model that it was made from, as `config`.") from None
    except (KeyError, RuntimeError) as error:
        raise InvalidModel(
            f"{file.name} looks like an upscaler, but some of its tensors are missing or wrong."
        ) from error
    if network.purpose not in ("SR", "Restoration") or {network.input_channels, network.output_channels} != {3}:
        cause = f"{file.name} is a {network.architecture.name} for {network.purpose}"
        raise InvalidModel(f"{cause}, with {network.input_channels} channels. Use an upscaler of whole RGB pictures.")
    return network.eval()


def _import_spandrel() -> Any:
    if find_spec("spandrel") is None:
        raise SetupError("An upscaler needs spandrel: run `pip install '.[vision]'`. Then restart the worker.")
    with _torchvision_or_stand_in():
        return import_module("spandrel")


@contextmanager
def _torchvision_or_stand_in() -> Iterator[None]:
    """Spandrel imports torchvision for two architectures that aren't upscalers, and no build of it may match torch."""
    if find_spec("torchvision"):
        yield
        return
    stand_in = ModuleType("torchvision")
    vars(stand_in).update(dict.fromkeys(TORCHVISION_NAMES))
    sys.modules.update(dict.fromkeys(TORCHVISION_MODULES, stand_in))
    try:
        yield
    finally:
        for name in TORCHVISION_MODULES:
            del sys.modules[name]
