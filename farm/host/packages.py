"""The optional packages that some of diffusers' and transformers' classes import. It loads neither library."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec

from farm.spec.card import Options


@dataclass(frozen=True)
class Package:
    module: str
    install: str
    classes: str
    """A pattern for the names of the classes that need it."""


TORCHVISION = Package(
    "torchvision",
    "pip install '.[vision]'",
    r"(Qwen\w+(VL|Omni)|Pixtral|Gemma4)Processor|CosmosTransformer3DModel|OmniGenPipeline",
)
PACKAGES = (
    TORCHVISION,
    Package("torchao", "pip install '.[quantized]'", "TorchAoConfig"),
    Package("bitsandbytes", "pip install bitsandbytes", "BitsAndBytesConfig"),
    Package("scipy", "pip install scipy", "LMSDiscreteScheduler"),
    Package("torchsde", "pip install torchsde", "CosineDPMSolverMultistepScheduler|DPMSolverSDEScheduler"),
    Package("cv2", "pip install opencv-python-headless", "ConsisIDPipeline"),
)


def classes_named_by(options: Options) -> list[str]:
    chosen = [options.scheduler, *options.quantization.values()]
    names = [options.pipeline, *(choice.name for choice in chosen if choice)]
    return [name for name in names if name]


def find_missing(class_names: Collection[str]) -> str | None:
    """Say which packages these classes need and this machine lacks, and how to install them."""
    lacks = []
    for package in PACKAGES:
        needing = [name for name in class_names if re.fullmatch(package.classes, name)]
        if needing and not find_spec(package.module):
            lacks.append(f"Its {needing[0]} needs {package.module}: run `{package.install}`.")
    return " ".join([*lacks, "Then restart the worker."]) if lacks else None
